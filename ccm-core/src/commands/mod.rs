//! `check`, `plan` and `instances`. Their fence is never opened, so they cannot write.

mod check;
mod instances;
mod permissions;
mod plan;
mod terminal;

use std::process::ExitCode;
use std::sync::Arc;

use futures::{StreamExt, stream};
use regex_lite::{Regex, RegexBuilder};
use serde::Serialize;
pub(crate) use terminal::print;
use tokio::time::Instant;

use self::terminal::Progress;
use crate::app::Invocation;
use crate::app::connector::Connector;
use crate::{Cloud, Controller, Error, Flags, Node, Presence, Result, Setup};

const AT_ONCE: usize = 32;

pub(crate) enum Command {
    Check,
    Plan,
    Instances(Option<Regex>),
}

impl Command {
    /// `None` for no command, which runs the controller.
    pub fn parse(words: &[String]) -> Result<Option<Self>> {
        let command = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => return Ok(None),
            ["check"] => Self::Check,
            ["plan"] => Self::Plan,
            ["instances"] => Self::Instances(None),
            ["instances", pattern] => Self::Instances(Some(whole_name(pattern)?)),
            ["instances", _, stray, ..] | ["check" | "plan", stray, ..] | [stray, ..] => {
                let remedy = match crate::config::parse_bool(stray) {
                    Ok(_) => format!("a boolean flag is written --name={stray}"),
                    Err(_) => "the commands are check, plan and instances [REGEX]".to_owned(),
                };
                return Err(
                    Error::invalid(format!("unexpected argument \"{stray}\"")).remedy(remedy)
                );
            }
        };
        Ok(Some(command))
    }
}

/// Quotes that a shell left in are dropped, and the pattern must match the whole name.
fn whole_name(pattern: &str) -> Result<Regex> {
    let pattern = pattern.trim_matches(['"', '\'']);
    let compile = |pattern: &str| RegexBuilder::new(pattern).size_limit(1 << 20).build();
    // Compiled alone first, so that a stray parenthesis cannot escape the anchors.
    compile(pattern).and_then(|_| compile(&format!("^(?:{pattern})$"))).map_err(|cause| {
        Error::invalid(format!("\"{pattern}\" is not a regular expression: {cause}"))
    })
}

/// A command's result, which has a form for people and one for programs.
trait Report: Serialize {
    fn to_text(&self) -> String;
    fn exit_code(&self) -> u8;
}

/// What a command works with.
struct Survey<'a> {
    setup: &'a Setup,
    controllers: &'a [Controller],
    /// One listing made after this serves the whole command.
    since: Instant,
}

pub(crate) async fn run(command: Command, invocation: Invocation) -> Result<ExitCode> {
    let Invocation { provider, profile, flags, controllers, .. } = invocation;
    let connector = Connector::new(provider, flags, true).await;
    let survey =
        Survey { setup: &connector.setup, controllers: &controllers, since: Instant::now() };
    let (cloud, flags) = (connector.connect().await, survey.setup.flags());
    Ok(match command {
        Command::Check => present(flags, &check::run(&survey, &profile, cloud).await),
        Command::Plan => present(flags, &plan::run(&survey, &cloud?).await?),
        Command::Instances(pattern) => {
            present(flags, &instances::run(&survey, &cloud?, pattern).await?)
        }
    })
}

fn present(flags: &Flags, report: &impl Report) -> ExitCode {
    let text = match flags.text("output") {
        "json" => format!("{:#}\n", serde_json::json!(report)),
        _ => report.to_text(),
    };
    if print(&text) == ExitCode::SUCCESS {
        ExitCode::from(report.exit_code())
    } else {
        ExitCode::FAILURE
    }
}

impl Survey<'_> {
    /// Whether a built-in controller is enabled and has something to do.
    fn runs(&self, name: &str, cloud: &Cloud) -> bool {
        self.controllers.iter().any(|controller| {
            controller.name == name && (controller.applies)(cloud, self.setup.flags())
        })
    }

    async fn nodes(&self) -> Result<Vec<Arc<Node>>> {
        let nodes = self.setup.cluster().nodes();
        nodes.synced().await.map(|()| nodes.all())
    }

    /// Each Node with what the cloud knows of it. An unmanaged one is not asked about.
    async fn presences(
        &self,
        instances: &dyn crate::Instances,
    ) -> Result<Vec<(Arc<Node>, Result<Presence>)>> {
        let look_up = async |node: Arc<Node>| {
            let presence = match node.is_unmanaged() {
                true => Ok(Presence::NotOurs),
                false => instances.lookup(&node, crate::Freshness::Since(self.since)).await,
            };
            (node, presence)
        };
        Ok(each("Nodes", self.nodes().await?, look_up).await)
    }
}

/// Works through `items` side by side, showing progress, and returns the results in order.
async fn each<T, R>(what: &'static str, items: Vec<T>, work: impl AsyncFn(T) -> R) -> Vec<R> {
    let mut progress = Progress::new(what, items.len());
    stream::iter(items)
        .map(|item| work(item))
        .buffered(AT_ONCE)
        .inspect(|_| progress.advance())
        .collect()
        .await
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names_only() {
        let pattern = whole_name("\"web|db-.*\"").unwrap();
        assert_eq!(
            ["web", "db-1", "web-1", "xdb-1"].map(|name| pattern.is_match(name)),
            [true, true, false, false]
        );
        assert!(whole_name("a)|(b").is_err());
    }

    #[test]
    fn a_boolean_after_a_space_is_explained() {
        let error = Command::parse(&["false".into()]).err().unwrap();
        assert!(error.to_string().ends_with("a boolean flag is written --name=false"), "{error}");
    }
}
