//! Tables and progress. Colour and redrawing are for terminals only.

use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::process::ExitCode;

use crate::host::if_simulated;

/// A table names this many things of one kind; the JSON has them all.
pub(super) const MOST_ROWS: usize = 10;

/// Writes to standard output. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> ExitCode {
    if_simulated!(process => process.print(text));
    match stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => ExitCode::FAILURE,
        _ => ExitCode::SUCCESS,
    }
}

/// Writes progress to standard error, since standard output is for the result alone.
pub(super) fn say(line: &str) {
    let line = line.replace(|c: char| c.is_control() && c != '\n', " ");
    if_simulated!(process => process.say(&line));
    let _ = writeln!(stderr(), "{line}");
}

/// Replaces the last line of standard error, if that is a terminal.
pub(super) fn redraw(line: &str) {
    if is_terminal(&stderr()) {
        let _ = write!(stderr(), "\r\x1b[K{line}");
    }
}

fn is_terminal(stream: &impl IsTerminal) -> bool {
    if_simulated!(_ => false);
    stream.is_terminal()
}

/// The ANSI code of a row's first cell, or of all of a bad one.
#[derive(Clone, Copy)]
pub(super) enum Tone {
    Plain = 0,
    Bad = 31,
    Good = 32,
    Notable = 33,
}

pub(super) struct Table<const N: usize>(Vec<(Tone, [String; N])>);

impl<const N: usize> Table<N> {
    pub fn new(columns: [&str; N]) -> Self {
        Self(vec![(Tone::Plain, columns.map(str::to_owned))])
    }

    /// Cells come from the cloud and the cluster, so control characters never reach the terminal.
    pub fn row(&mut self, tone: Tone, cells: [&str; N]) {
        self.0.push((tone, cells.map(|cell| cell.replace(char::is_control, " "))));
    }

    /// Nothing at all when there are no rows.
    pub fn render(&self) -> String {
        if self.0.len() == 1 {
            return String::new();
        }
        let has_colour = is_terminal(&stdout())
            && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let width = |column: usize| {
            self.0.iter().map(|(_, cells)| cells[column].chars().count()).max().unwrap_or(0)
        };
        let widths: [usize; N] =
            std::array::from_fn(|column| if column + 1 < N { width(column) } else { 0 });
        let line = |(tone, cells): &(Tone, [String; N])| {
            let mut cells: Vec<String> =
                cells.iter().zip(widths).map(|(cell, width)| pad(cell, width)).collect();
            let coloured = if let Tone::Bad = tone { N } else { 1 };
            for cell in cells.iter_mut().take(coloured).filter(|_| has_colour) {
                *cell = format!("\x1b[{}m{cell}\x1b[0m", *tone as u8);
            }
            format!("{}\n", cells.join("  ").trim_end())
        };
        self.0.iter().map(line).collect()
    }
}

fn pad(cell: &str, width: usize) -> String {
    cell.to_owned() + &" ".repeat(width.saturating_sub(cell.chars().count()))
}

pub(super) fn or_dash(cell: &str) -> &str {
    if cell.is_empty() { "-" } else { cell }
}

/// Stands for the rows that a table leaves out.
pub(super) fn more<T>(rest: &[T]) -> String {
    format!("and {} more, which -o json lists", rest.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_cells_stay_text() {
        let mut table = Table::new(["NAME", "STATE"]);
        table.row(Tone::Plain, ["wé\x1b[2Jb", "a\nb"]);
        let text = table.render().replace("\x1b[0m", "");
        assert_eq!(text, "NAME     STATE\nwé [2Jb  a b\n");
    }
}
