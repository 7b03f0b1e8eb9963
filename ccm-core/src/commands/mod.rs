//! The commands. Only `cleanup` and `hand-over` ever open the fence, so no other can write to the cloud.

mod check;
mod cleanup;
mod clusters;
mod examination;
mod finding;
mod hand_over;
mod inheritance;
mod instances;
mod inventory;
mod leader;
mod liveness;
mod manifests;
mod origin;
mod permissions;
mod plan;
mod removal;
mod status;
mod survey;
mod terminal;
mod verify;

use std::process::ExitCode;

pub(crate) use inheritance::describe_leader;
use regex_lite::{Regex, RegexBuilder};
use serde_json::json;
pub(crate) use terminal::print;
use tokio::time::Instant;

use self::inheritance::Inheritance;
use self::survey::{Report, Survey};
use crate::app::connector::Connector;
use crate::app::invocation::Invocation;
use crate::app::signals::Signals;
use crate::cluster::endpoints::Endpoints;
use crate::controllers::service::names::Names;
use crate::{Cloud, Error, Flags, Profile, Result};

const NAMES: [&str; 9] = [
    "status",
    "check",
    "plan",
    "instances",
    "cleanup",
    "clusters",
    "hand-over",
    "verify",
    "completion",
];

pub(crate) enum Command {
    /// With the Service or Node that is asked about.
    Status(Option<String>),
    Check,
    Plan,
    Instances(Option<Regex>),
    Cleanup(Vec<String>),
    Clusters,
    HandOver(hand_over::Arguments),
    /// With the backend's image, if it is given.
    Verify(Option<String>),
    /// One of the provider's own.
    Provider(&'static str),
    /// What `verify` runs in its pod, with the token to respond with.
    VerifyBackend(String),
}

impl Command {
    pub fn names(profile: &Profile) -> Vec<&'static str> {
        NAMES.into_iter().chain(profile.commands.iter().map(|(name, _)| *name)).collect()
    }

    /// `None` for no command, which runs the controller.
    pub fn parse(words: &[String], profile: &Profile) -> Result<Option<Self>> {
        if let Some((name, _)) = profile.commands.iter().find(|(name, _)| words == [*name]) {
            return Ok(Some(Self::Provider(name)));
        }
        let command = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            [] => return Ok(None),
            ["status"] => Self::Status(None),
            ["status", object] => Self::Status(Some(object.to_owned())),
            ["check"] => Self::Check,
            ["plan"] => Self::Plan,
            ["instances"] => Self::Instances(None),
            ["instances", pattern] => Self::Instances(Some(whole_name(pattern)?)),
            ["cleanup", ..] => Self::Cleanup(words[1..].to_vec()),
            ["clusters"] => Self::Clusters,
            ["hand-over", ref rest @ ..] => Self::HandOver(hand_over::Arguments::parse(rest)?),
            ["verify"] => Self::Verify(None),
            ["verify", image] => Self::Verify(Some(image.to_owned())),
            ["verify-backend", token] => Self::VerifyBackend(token.to_owned()),
            ["status" | "instances" | "verify", _, stray, ..]
            | ["check" | "plan" | "clusters", stray, ..]
            | [stray, ..] => {
                let remedy = match crate::config::parse_bool(stray) {
                    Ok(_) => format!("a boolean flag is written --name={stray}"),
                    Err(_) => format!("the commands are {}", Self::names(profile).join(", ")),
                };
                return Err(Error::invalid(format!("unexpected argument \"{stray}\"; {remedy}")));
            }
        };
        Ok(Some(command))
    }

    /// What can delete goes by its own command line alone.
    fn inherits(&self) -> bool {
        use Command::*;
        matches!(self, Status(_) | Check | Plan | Instances(_) | Verify(_))
    }

    /// A flag of another command would be ignored, and the user would believe otherwise.
    pub fn check_flags(command: Option<&Self>, flags: &Flags) -> Result<()> {
        let plans = matches!(command, Some(Self::Plan));
        let cleans = matches!(command, Some(Self::Cleanup(_)));
        let hands_over = matches!(command, Some(Self::HandOver(_)));
        let owners = [
            ("filename", "check and plan", plans || matches!(command, Some(Self::Check))),
            ("namespace", "check -f and plan -f", flags.is_given("filename")),
            match flags.text("fail-on") {
                "warnings" => {
                    ("fail-on", "check -f, with that value", !plans && flags.is_given("filename"))
                }
                _ => ("fail-on", "plan, with that value", plans),
            },
            ("yes", "cleanup", cleans),
            ("dry-run", "hand-over", hands_over),
            ("cluster-id", "cleanup and hand-over", cleans || hands_over),
        ];
        match owners.iter().find(|(flag, _, applies)| !applies && flags.is_given(flag)) {
            Some((flag, owner, _)) => Err(Error::invalid(format!("--{flag} is only for {owner}"))),
            None => Ok(()),
        }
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

pub(crate) async fn run(command: Command, invocation: Invocation) -> Result<ExitCode> {
    // The others have nothing to clean up, so a signal may end them at once.
    let signals = match command {
        Command::Verify(_) | Command::VerifyBackend(_) => Signals::listen()?,
        _ => Signals::default(),
    };
    let (text, exit_code) = execute(command, invocation, &signals).await?;
    let is_printed = print(&text) == ExitCode::SUCCESS;
    Ok(if is_printed { exit_code.into() } else { ExitCode::FAILURE })
}

/// The command's output and exit code.
pub(crate) async fn execute(
    command: Command,
    invocation: Invocation,
    signals: &Signals,
) -> Result<(String, u8)> {
    let Invocation { provider, profile, flags, controllers } = invocation;
    if let Command::VerifyBackend(token) = command {
        return verify::backend::serve(token, signals).await.map(|()| (String::new(), 0));
    }
    if matches!(command, Command::Check) && flags.is_given("filename") {
        return Ok(render(&flags, manifests::check(&*provider, flags.clone()).await?));
    }
    let mut connector = Connector::new(provider, flags, true).await;
    let mut inheritance = Inheritance::default();
    if command.inherits() && connector.setup.flags().boolean("inherit-flags") {
        inheritance = inheritance::inherit(&mut connector.setup, &profile).await?;
    }
    let mut controllers = controllers.select(connector.setup.flags().list("controllers"))?;
    if let Command::Clusters = command {
        origin::do_without_unread_cluster(&mut connector).await;
    }
    let (cluster, context) = origin::choose_cluster(&mut connector).await?;
    if let Command::Provider(name) = command {
        terminal::say(&format!("Cluster: {cluster}"));
        return Ok((connector.provider.run_command(name, &connector.setup).await?, 0));
    }
    // It comes first, since a provider may start the store of Services when it connects.
    let proposal = manifests::Proposal::make(&connector.setup, &profile).await?;
    let (names, since) = (Names::new(connector.setup.cluster(), &profile), Instant::now());
    let (connected, setup) = (connector.connect().await, connector.setup);
    let config = connected.as_ref().map(Cloud::describe).map_err(Error::clone);
    if let Ok(cloud) = &connected {
        controllers.retain(|controller| (controller.applies)(cloud, setup.flags()));
    }
    // Only `check` goes on without a cloud.
    let mut cloud = connected.or_else(|error| match command {
        Command::Check => Ok(Cloud::new()),
        _ => Err(error),
    })?;
    cloud.profile = profile;
    let endpoints = match &setup.cluster().endpoints {
        leaders if leaders.is_forbidden() => Endpoints::new(setup.cluster().kube()),
        shared => shared.clone(),
    };
    let survey =
        &Survey { setup, cloud, controllers, context, names, since, inheritance, endpoints };
    let mut report = match command {
        Command::Status(object) => status::run(survey, object.as_deref()).await?,
        Command::Check => check::run(survey, config.clone()).await,
        Command::Plan => plan::run(survey, proposal).await?,
        Command::Instances(pattern) => instances::run(survey, pattern).await?,
        Command::Cleanup(names) => cleanup::run(survey, &names).await?,
        Command::Clusters => clusters::run(survey).await?,
        Command::HandOver(arguments) => hand_over::run(survey, arguments).await?,
        Command::Verify(image) => verify::run(survey, image, signals).await?,
        Command::VerifyBackend(_) | Command::Provider(_) => return Ok(Default::default()),
    };
    // Against the wrong cluster or cloud a command would look just as sure, so it names both.
    let cloud = config.as_deref().unwrap_or("none");
    report.json["read"] = json!({"cluster": cluster, "cloud": cloud});
    let mut heading = format!("Cluster: {cluster}\nCloud: {cloud}");
    if let Some(flags) = survey.inheritance.describe() {
        heading += &format!("\nThe leader's flags: {flags}");
        report.json["read"]["leaderFlags"] = flags.into();
    }
    if survey.flags().text("output") != "json" {
        // Standard output holds the table or the list alone, for a program to read.
        terminal::say(&heading);
    }
    Ok(render(survey.flags(), report))
}

fn render(flags: &Flags, Report { text, json, exit_code }: Report) -> (String, u8) {
    (if flags.text("output") == "json" { format!("{json:#}\n") } else { text }, exit_code)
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
        let error = Command::parse(&["false".into()], &Profile::default()).err().unwrap();
        assert!(error.to_string().ends_with("a boolean flag is written --name=false"), "{error}");
    }
}
