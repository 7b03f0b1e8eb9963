//! Reads a command line the way Go's pflag does, through clap.

use clap::builder::PossibleValuesParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Command};
use clap_complete::Shell;

use super::flag::{Flag, Kind, Visibility};
use super::values::{Flags, Setting};
use crate::{Error, Result};

/// Flags under one heading of `--help`.
#[derive(Clone, Debug)]
pub(crate) struct Section {
    pub title: &'static str,
    pub flags: Vec<Flag>,
}

impl Section {
    pub fn new(title: &'static str, flags: &[Flag]) -> Self {
        Self { title, flags: flags.to_vec() }
    }
}

const WORDS: &str = "words";

/// Parses the arguments after the program's name into flags and the remaining words.
pub(crate) fn parse(
    sections: &[Section],
    arguments: &[impl AsRef<str>],
) -> Result<(Flags, Vec<String>)> {
    let flags: Vec<Flag> =
        sections.iter().flat_map(|section| section.flags.iter().copied()).collect();
    let matches = command(sections, false)
        .try_get_matches_from(normalize(&flags, arguments))
        .map_err(explain)?;
    let texts = |id| Vec::from_iter(matches.get_many::<String>(id).into_iter().flatten().cloned());
    let setting = |flag: Flag| Ok((flag.name, Setting::new(flag, texts(flag.name))?));
    Ok((Flags(flags.into_iter().map(setting).collect::<Result<_>>()?), texts(WORDS)))
}

/// The flags' part of `--help`, or of `--help-all`.
pub(crate) fn help(sections: &[Section], all: bool) -> String {
    command(sections, all).help_template("{all-args}").render_help().to_string()
}

/// A script that completes these commands and every flag.
pub(crate) fn completion(
    sections: &[Section],
    program: &str,
    commands: &[&'static str],
    shell: &str,
) -> Result<String> {
    let shell: Shell = shell.parse().map_err(|_| {
        Error::invalid("completion takes one of bash, zsh, fish, elvish and powershell")
    })?;
    let mut sections = sections.to_vec();
    sections
        .iter_mut()
        .for_each(|it| it.flags.retain(|flag| flag.visibility != Visibility::Ignored));
    let words = |words: Arg| words.hide(false).value_parser(PossibleValuesParser::new(commands));
    let (mut command, mut script) = (command(&sections, true).mut_arg(WORDS, words), Vec::new());
    clap_complete::generate(shell, &mut command, program, &mut script);
    Ok(String::from_utf8_lossy(&script).into_owned())
}

fn command(sections: &[Section], show_all: bool) -> Command {
    let arguments = sections.iter().flat_map(|section| {
        section.flags.iter().map(|flag| argument(flag, show_all).help_heading(section.title))
    });
    Command::new("ccm")
        .no_binary_name(true)
        .disable_help_flag(true)
        .args(arguments)
        .arg(Arg::new(WORDS).action(ArgAction::Append).hide(true))
}

fn argument(flag: &Flag, show_all: bool) -> Arg {
    let help = match (flag.visibility, flag.default) {
        (Visibility::Ignored, _) => "Accepted, with no effect".to_owned(),
        (_, "" | "false") => flag.help.to_owned(),
        (_, default) => format!("{} [default: {default}]", flag.help),
    };
    let argument = Arg::new(flag.name)
        .long(flag.name)
        .short(flag.short)
        .action(ArgAction::Append)
        .value_name(flag.kind.placeholder())
        .help(help)
        .hide(!show_all && flag.visibility != Visibility::Everyday);
    match flag.kind {
        Kind::Boolean => {
            argument.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        _ => argument.allow_hyphen_values(true),
    }
}

/// Maps `_` to `-` in flag names and drops empty words, which templates leave behind.
fn normalize(flags: &[Flag], arguments: &[impl AsRef<str>]) -> Vec<String> {
    let takes_next_word = |word: &str| {
        flags.iter().filter(|flag| flag.kind != Kind::Boolean).any(|flag| {
            word.strip_prefix("--") == Some(flag.name)
                || flag.short.is_some_and(|letter| word == format!("-{letter}"))
        })
    };
    let mut normalized = Vec::new();
    let mut words = arguments.iter().map(AsRef::as_ref);
    while let Some(word) = words.next() {
        let (name, value) = word.split_at(word.find('=').unwrap_or(word.len()));
        let word =
            if word.starts_with("--") { name.replace('_', "-") + value } else { word.to_owned() };
        let value = if takes_next_word(&word) { words.next() } else { None };
        normalized.extend(Some(word).filter(|word| !word.is_empty()));
        normalized.extend(value.map(str::to_owned));
    }
    normalized
}

fn explain(error: clap::Error) -> Error {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let argument = context(ContextKind::InvalidArg).unwrap_or_default();
    Error::invalid(match (error.kind(), context(ContextKind::SuggestedArg)) {
        (ErrorKind::UnknownArgument, Some(near)) => {
            format!("unknown flag {argument}; did you mean {near}?")
        }
        (ErrorKind::UnknownArgument, None) => {
            format!("unknown flag {argument}; --help-all lists every flag")
        }
        _ => format!("{argument} needs a value; write it as --name=value"),
    })
}
