//! Reads the INI dialect of Go's `gcfg`, in which most cloud-configs are written.
//!
//! No library reads that dialect's quotes, escapes and comments as `gcfg` does. Errors give the line
//! and the key, never a value: values are credentials.

use std::collections::BTreeMap;
use std::fmt;

use crate::Error;

/// What gcfg counts as blank around names and values, and the no-break space of text pasted from a web page.
const BLANKS: [char; 3] = [' ', '\t', '\u{a0}'];

/// A longer name is more likely part of a credential than a misspelt key.
const LONGEST_NAME_SHOWN: usize = 32;

/// The one section that a file may hold, and its keys. Names match in any case.
///
/// ```
/// use ccm_core::config::ini::Schema;
///
/// const GLOBAL: Schema = Schema::new("Global", &["api-url"]).with_booleans(&["insecure"]);
/// let global = GLOBAL.parse("[global]\nAPI-URL = https://cloud.example.com ; production\ninsecure\n")?;
/// assert_eq!(global.text("api-url"), Some("https://cloud.example.com"));
/// assert_eq!(global.boolean("insecure"), Some(true));
/// # Ok::<(), ccm_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    section: &'static str,
    texts: &'static [&'static str],
    booleans: &'static [&'static str],
}

/// The values that a file gives. Where a key is repeated, the last one counts.
pub struct Section(BTreeMap<String, String>);

impl Section {
    /// The value of a text key. `key =` gives an empty one.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(&key.to_ascii_lowercase()).map(String::as_str)
    }

    /// The value of a boolean key.
    pub fn boolean(&self, key: &str) -> Option<bool> {
        self.text(key).map(|value| value == "true")
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl Schema {
    /// The section's name without brackets, and the keys that take any text.
    pub const fn new(section: &'static str, texts: &'static [&'static str]) -> Self {
        Self { section, texts, booleans: &[] }
    }

    /// Keys that take `true`, `yes`, `on`, `1` or their opposites. The key alone means true.
    #[must_use]
    pub const fn with_booleans(self, booleans: &'static [&'static str]) -> Self {
        Self { booleans, ..self }
    }

    /// Reads a whole file. Anything outside the schema is an error, so that no setting is lost quietly.
    pub fn parse(&self, file: &str) -> Result<Section, Error> {
        let file = file.trim_start_matches('\u{feff}').replace('\r', "");
        let mut lines = (1..).zip(file.lines());
        let mut in_section = false;
        let mut values = BTreeMap::new();
        while let Some((number, line)) = lines.next() {
            let at_line = |problem: String| Error::invalid(format!("line {number}: {problem}"));
            let line = line.trim_start_matches(BLANKS);
            if let Some(header) = line.strip_prefix('[') {
                self.check_header(header).map_err(at_line)?;
                in_section = true;
            } else if !is_blank_or_comment(line) {
                let (key, value) = self
                    .setting(line, &mut lines.by_ref().map(|(_, line)| line))
                    .map_err(at_line)?;
                if !in_section {
                    let section = self.section;
                    return Err(at_line(format!("{key} needs the line [{section}] above it")));
                }
                values.insert(key.to_ascii_lowercase(), value);
            }
        }
        Ok(Section(values))
    }

    fn check_header(&self, header: &str) -> Result<(), String> {
        let only = self.section;
        let (name, rest) = header.split_once(']').ok_or("the section name lacks its closing ]")?;
        let name = name.trim_matches(BLANKS);
        if !name.eq_ignore_ascii_case(only) {
            let name = name
                .chars()
                .take(LONGEST_NAME_SHOWN)
                .collect::<String>()
                .replace(char::is_control, "?");
            return Err(format!("unknown section [{name}]; the only section is [{only}]"));
        }
        if !is_blank_or_comment(rest) {
            return Err(format!("text follows [{only}]; put each setting on a line of its own"));
        }
        Ok(())
    }

    /// The key as the schema spells it, and its value.
    fn setting<'a>(
        &self,
        line: &'a str,
        following: &mut impl Iterator<Item = &'a str>,
    ) -> Result<(&'static str, String), String> {
        let end =
            line.find(|c: char| !c.is_alphanumeric() && !"-_".contains(c)).unwrap_or(line.len());
        let (name, rest) = line.split_at(end);
        let value = rest.trim_start_matches(BLANKS).strip_prefix('=');
        let key = self.keys().find(|key| key.eq_ignore_ascii_case(name));
        let key = key.ok_or_else(|| self.unknown_key(name, value))?;
        let is_boolean = self.booleans.contains(&key);
        let value = match value {
            Some(value) => unquote(value, following)
                .map_err(|problem| format!("the value of {key} {problem}"))?,
            None if is_boolean && is_blank_or_comment(rest) => "true".to_owned(),
            None => return Err(format!("{key} must be followed by = and its value")),
        };
        if !is_boolean {
            return Ok((key, value));
        }
        match value.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok((key, "true".to_owned())),
            "false" | "no" | "off" | "0" => Ok((key, "false".to_owned())),
            _ => Err(format!("{key} must be true or false")),
        }
    }

    fn keys(&self) -> impl Iterator<Item = &'static str> {
        self.texts.iter().chain(self.booleans).copied()
    }

    fn unknown_key(&self, name: &str, value: Option<&str>) -> String {
        let known = self.keys().collect::<Vec<_>>().join(", ");
        // The tail of a credential that an editor wrapped onto its own line must not be shown as a key.
        let has_value = value.is_some_and(|value| !value.trim_matches([' ', '\t', '=']).is_empty());
        let reads_as_words = name.chars().all(|c| c.is_ascii_lowercase() || "-_".contains(c));
        if (1..=LONGEST_NAME_SHOWN).contains(&name.len()) && (has_value || reads_as_words) {
            format!("unknown key {name}; the keys are {known}")
        } else {
            format!("expected key = value on one line; the keys are {known}")
        }
    }
}

fn is_blank_or_comment(text: &str) -> bool {
    matches!(text.trim_start_matches(BLANKS).chars().next(), None | Some(';' | '#'))
}

/// Drops quotes, the comment and outer blanks, joins continued lines, and reads escapes.
fn unquote<'a>(
    first: &'a str,
    following: &mut impl Iterator<Item = &'a str>,
) -> Result<String, &'static str> {
    let mut chars = first.trim_start_matches(BLANKS).chars();
    let mut value = String::new();
    let mut kept = 0;
    let mut quoted = false;
    while let Some(c) = chars.next() {
        match c {
            '\0' => return Err("holds a NUL byte; save the file as UTF-8"),
            '"' => quoted = !quoted,
            ';' | '#' if !quoted => break,
            '\\' => match chars.next() {
                Some(escaped @ ('\\' | '"')) if quoted => value.push(escaped),
                Some('n') if quoted => value.push('\n'),
                Some('t') if quoted => value.push('\t'),
                None if !quoted => {
                    chars = following.next().unwrap_or_default().chars();
                    continue;
                }
                _ => {
                    return Err(
                        r"has a stray backslash; put the value in double quotes and write \\",
                    );
                }
            },
            _ => value.push(c),
        }
        if quoted || !BLANKS.contains(&c) {
            kept = value.len();
        }
    }
    if quoted {
        return Err("opens a double quote that does not close on the same line");
    }
    value.truncate(kept);
    Ok(value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SCHEMA: Schema =
        Schema { section: "Global", texts: &["k", "api-key"], booleans: &["flag"] };

    fn global(lines: &str) -> Section {
        SCHEMA.parse(&format!("[Global]\n{lines}")).unwrap()
    }

    #[test]
    fn values_read_as_gcfg_reads_them() {
        for (lines, value) in [
            ("k = ab#cd", "ab"),
            ("k = a;c", "a"),
            ("k =  a  b  ", "a  b"),
            ("\tK\t=\tx\t\r\n", "x"),
            (r#"k = "a;b" c"#, "a;b c"),
            ("k = a\"#\"b", "a#b"),
            (r#"k = " padded " ; note"#, " padded "),
            ("k = 'a'", "'a'"),
            (r#"k = "\\ \" \n \t.""#, "\\ \" \n \t."),
            ("k = a\\\r\nb", "ab"),
            ("k = a=b==", "a=b=="),
            ("k\u{a0}=\u{a0}x\u{a0}", "x"),
            ("k =", ""),
            ("  ; indented comment\nk = x", "x"),
            ("flag\nk = x", "x"),
            ("k = first\nk = last", "last"),
            ("k = first\n[ GLOBAL ] # again\nk = last", "last"),
        ] {
            assert_eq!(global(lines).text("k"), Some(value), "{lines:?}");
        }
    }

    #[test]
    fn booleans_take_every_spelling() {
        for line in ["flag", "flag ; note", "flag = TRUE", "flag=yes", "flag = On", "flag = \"1\""]
        {
            assert_eq!(global(line).boolean("flag"), Some(true), "{line}");
        }
        for line in ["flag = false", "flag = No", "flag = off", "flag\nflag = 0"] {
            assert_eq!(global(line).boolean("flag"), Some(false), "{line}");
        }
        assert_eq!(global("").boolean("flag"), None);
    }

    #[test]
    fn an_empty_file_and_a_byte_order_mark_are_accepted() {
        assert_eq!(SCHEMA.parse("").unwrap().text("k"), None);
        assert_eq!(
            SCHEMA.parse("\u{feff}[global]\r\nAPI-Key = x\r\n").unwrap().text("api-key"),
            Some("x")
        );
    }

    #[test]
    fn errors_name_the_line_and_the_cause_but_no_value() {
        for (file, message) in [
            (
                "[Global]\n\napi_key = s3cret",
                "line 3: unknown key api_key; the keys are k, api-key, flag",
            ),
            ("[Global]\nk = a\\\nb\nflags", "line 4: unknown key flags"),
            ("[Global]\nk: s3cret", "line 2: k must be followed by ="),
            ("[Global]\nk", "line 2: k must be followed by ="),
            ("[Global]\nflag =", "line 2: flag must be true or false"),
            ("[Global]\nflag = s3cret", "line 2: flag must be true or false"),
            ("[Global]\nk = \"s3cret\n\"", "line 2: the value of k opens a double quote"),
            ("[Global]\nk = \"s3cret\\x\"", "line 2: the value of k has a stray backslash"),
            ("[Global]\nk = s3cret\\n", "line 2: the value of k has a stray backslash"),
            ("[Global]\nk = s3cret\0", "line 2: the value of k holds a NUL"),
            ("[Global]\nk = wrapped\ns3cret", "line 3: expected key = value"),
            ("[Global]\nk = wrapped\ns3cret==", "line 3: expected key = value"),
            ("k = s3cret\n[Global]", "line 1: k needs the line [Global] above it"),
            ("[Other]", "line 1: unknown section [Other]"),
            ("[Global \"x\"]", "line 1: unknown section"),
            ("[Global] k = s3cret", "line 1: text follows [Global]"),
            ("[Global", "line 1: the section name lacks its closing ]"),
        ] {
            let error = SCHEMA.parse(file).unwrap_err().to_string();
            assert!(error.contains(message) && !error.contains("s3cret"), "{file:?}: {error}");
        }
    }

    #[test]
    fn debug_output_shows_keys_only() {
        assert_eq!(format!("{:?}", global("api-key = s3cret")), r#"["api-key"]"#);
    }

    proptest! {
        #![proptest_config(sandbox::seeded())]

        #[test]
        fn any_quoted_text_comes_back_unchanged(text in "[ -~\t\né\u{a0}]{0,20}") {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            let section = global(&format!("k = \"{escaped}\""));
            prop_assert_eq!(section.text("k"), Some(text.as_str()));
        }

        #[test]
        fn every_refusal_names_a_line(file in r##"(\[Global\]\n)?(k ?=|flag|[\\"'#;=\[\] \t\r\n\x00é]|\PC){0,24}"##) {
            if let Err(error) = SCHEMA.parse(&file) {
                prop_assert!(error.to_string().contains("line "), "{error}");
            }
        }
    }
}
