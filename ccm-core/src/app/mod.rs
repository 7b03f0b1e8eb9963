//! The builder that turns a provider into a program.

pub(crate) mod connector;
pub(crate) mod invocation;
pub(crate) mod logging;
pub(crate) mod manager;
mod reference;
mod reload;
pub(crate) mod runtime;
pub(crate) mod signals;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;

use self::invocation::{Invocation, validate};
use self::signals::Signals;
use crate::commands::{self, Command};
use crate::controllers::registry::Registry;
use crate::flags::parser::{self, Section};
use crate::{Controller, Flag, Flags, Profile, Provider, Result};

const COMMANDS: &str = "\
With no command it runs the controller. The commands take the same flags. These write nothing:
  status [OBJECT]    Show every load balancer, or what is wrong with NAMESPACE/NAME or node/NAME
  check              Test the configuration, the cloud, the permissions, every Node and Service
  check -f FILE      Test Service manifests, with no cluster and no cloud
  plan               Show what the controller would do now; exit code 2 if there are changes
  plan -f FILE       Show what these manifests would do to the cloud, once applied
  instances [REGEX]  List the cloud's machines, or those whose whole name matches
  cleanup [NAME...]  List orphans and kept addresses; exit code 2 if there are orphans
  clusters           List the clusters that have something in this cloud; it needs no cluster
  completion SHELL   Print completions for bash, zsh, fish, elvish or powershell";
const WRITING_COMMANDS: &str = "\
These write:
  cleanup --yes [NAME...]   Delete the orphans, or only what is named
  hand-over NAME TO...      Give a kept address another NAMESPACE/NAME, CLUSTER-ID or both
  verify [IMAGE]            Test the running controller with a load balancer and real traffic";

/// A cloud controller manager: the framework's controllers and flags around one provider.
///
/// Each builder has its own controllers and flags.
#[must_use]
pub struct App {
    provider: Box<dyn Provider>,
    controllers: Registry,
    sections: Vec<Section>,
}

impl App {
    /// The node, node lifecycle, service and route controllers, with the default flags.
    pub fn new(provider: impl Provider) -> Self {
        Self {
            provider: Box::new(provider),
            controllers: Registry::built_in(),
            sections: Vec::new(),
        }
    }

    /// Adds a controller, in place of any of the same name.
    pub fn add_controller(mut self, controller: Controller) -> Self {
        self.controllers.add(controller);
        self
    }

    /// Removes a controller, with its aliases.
    pub fn remove_controller(mut self, name: &str) -> Self {
        self.controllers.remove(name);
        self
    }

    /// Adds flags under a heading of `--help`, which is created on first use.
    pub fn add_flags(mut self, section: &'static str, flags: &[Flag]) -> Self {
        match self.sections.iter_mut().find(|known| known.title == section) {
            Some(known) => known.flags.extend(flags),
            None => self.sections.push(Section::new(section, flags)),
        }
        self
    }

    /// Runs the process's command line. The exit code is 0, 1 for any error, or 2 when `plan` or `cleanup` finds something to do.
    pub fn run(self) -> ExitCode {
        self.run_with(
            std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()),
        )
    }

    /// As [`run`](Self::run), with these arguments after the program's name. It makes its own Tokio runtime.
    pub fn run_with(self, arguments: impl IntoIterator<Item = impl Into<String>>) -> ExitCode {
        let arguments: Vec<String> = arguments.into_iter().map(Into::into).collect();
        let result = runtime::build().and_then(|runtime| {
            let result = runtime.block_on(self.execute(&arguments));
            // A DNS look-up that hangs on its thread must not delay the exit.
            runtime.shutdown_background();
            result
        });
        result.unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "error: {error}");
            ExitCode::FAILURE
        })
    }

    pub(crate) async fn execute(self, arguments: &[String]) -> Result<ExitCode> {
        let profile = self.provider.profile();
        let sections = crate::flags::sections(&profile, &self.sections)?;
        if let Some(page) = page_for(arguments, &profile) {
            return Ok(commands::print(&page));
        }
        // `--version=vX.Y.Z` only changed what the Go controller called itself.
        let arguments: Vec<_> =
            arguments.iter().filter(|argument| !argument.starts_with("--version=v")).collect();
        let (flags, words) = parser::parse(&sections, &arguments)?;
        if words == ["help"] || flags.boolean("help") || flags.boolean("help-all") {
            return Ok(commands::print(&self.help(&profile, &sections, flags.boolean("help-all"))));
        }
        if flags.boolean("version") {
            return Ok(commands::print(&version(&profile)));
        }
        if words.first().is_some_and(|word| word == "completion") {
            let (program, shell) = (profile.binary_name(), words[1..].join(" "));
            return Ok(commands::print(&parser::completion(
                &sections,
                &program,
                &Command::names(&profile),
                &shell,
            )?));
        }
        let command = Command::parse(&words, &profile)?;
        Command::check_flags(command.as_ref(), &flags)?;
        let wants_help = profile.help_on_error.is_some_and(|flag| flags.boolean(flag));
        let full_help = wants_help.then(|| self.help(&profile, &sections, true));
        let result = self.start(profile, flags, command).await;
        if let (Err(_), Some(help)) = (&result, full_help) {
            let _ = writeln!(std::io::stderr(), "{help}");
        }
        result
    }

    async fn start(
        self,
        profile: Profile,
        flags: Flags,
        command: Option<Command>,
    ) -> Result<ExitCode> {
        logging::start(&flags, command.is_some())?;
        let invocation = self.invoke(profile, flags)?;
        match command {
            Some(command) => commands::run(command, invocation).await,
            None => manager::run(invocation, Signals::listen()?).await.map(|()| ExitCode::SUCCESS),
        }
    }

    pub(crate) fn invoke(self, profile: Profile, flags: Flags) -> Result<Invocation> {
        validate(&flags, &profile)?;
        crate::client::install_crypto();
        Ok(Invocation { provider: self.provider, profile, flags, controllers: self.controllers })
    }

    fn help(&self, profile: &Profile, sections: &[Section], all: bool) -> String {
        let (name, title, flags) =
            (profile.binary_name(), profile.title, parser::help(sections, all));
        let own = String::from_iter(
            profile.commands.iter().map(|(name, help)| format!("  {name:<18} {help}\n")),
        );
        format!(
            "The Kubernetes cloud controller manager for {title}\n\nUsage: {name} [COMMAND] [FLAGS]\n\n{COMMANDS}\n{own}{WRITING_COMMANDS}\n\n\
             {flags}\nControllers: {}\n",
            self.controllers.describe()
        )
    }
}

fn page_for(arguments: &[String], profile: &Profile) -> Option<String> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["reference"] => Some(reference::provider(profile)),
        ["reference", "--common"] => Some(reference::common()),
        ref words if words.contains(&"--version=raw") => Some(version(profile)),
        _ => None,
    }
}

fn version(profile: &Profile) -> String {
    format!("{} v{}\n", profile.binary_name(), profile.version)
}
