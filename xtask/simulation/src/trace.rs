//! Everything that happened in a run, in order. The same seed must give the same trace.

use std::fmt::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use sandbox::lock;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// An event of the script, or a verdict.
    Script,
    /// A write, a fault, or a change of a status or a process.
    Change,
    /// A read, or a write of a Lease or an Event.
    Routine,
    /// What a controller warned of, in its log or in an Event.
    Warning,
    /// The rest of what it said.
    Log,
}

struct Line {
    at: Duration,
    topic: Topic,
    text: String,
    /// A request's URI and body.
    request: Option<(String, Bytes)>,
}

/// Clones share their lines.
#[derive(Clone)]
pub struct Trace {
    start: Instant,
    lines: Arc<Mutex<Vec<Line>>>,
}

impl Trace {
    pub fn begin() -> Self {
        Self { start: Instant::now(), lines: Arc::default() }
    }

    pub fn note(&self, topic: Topic, text: String) {
        lock(&self.lines).push(Line { at: self.start.elapsed(), topic, text, request: None });
    }

    pub fn note_request(&self, topic: Topic, text: String, uri: String, body: Bytes) {
        let request = Some((uri, body));
        lock(&self.lines).push(Line { at: self.start.elapsed(), topic, text, request });
    }

    /// The first line on one of these topics that passes `test`.
    pub fn find(&self, topics: &[Topic], test: impl Fn(&str) -> bool) -> Option<String> {
        let lines = lock(&self.lines);
        let found = lines.iter().find(|line| topics.contains(&line.topic) && test(&line.text));
        found.map(|line| line.text.clone())
    }

    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        for line in lock(&self.lines).iter() {
            hash.update(line.at.as_millis().to_be_bytes());
            hash.update(&line.text);
            if let Some((uri, body)) = &line.request {
                hash.update(uri);
                hash.update(body);
            }
        }
        hash.finalize().into()
    }

    /// The events, writes, faults and warnings. A line that repeats is shown once.
    pub fn timeline(&self) -> String {
        let (lines, mut out) = (lock(&self.lines), String::new());
        let is_shown = |line: &&Line| !matches!(line.topic, Topic::Routine | Topic::Log);
        let shown = Vec::from_iter(lines.iter().filter(is_shown));
        for same in shown.chunk_by(|a, b| a.text == b.text) {
            let Line { at, topic, text, .. } = same[0];
            let indent = if *topic == Topic::Script { "" } else { "    " };
            let times = if same.len() > 1 { format!(" ({} times)", same.len()) } else { "".into() };
            writeln!(out, "{:9.3}  {indent}{text:.400}{times}", at.as_secs_f64()).ok();
        }
        out
    }

    /// Every line, with each request in full.
    pub fn in_full(&self) -> String {
        let mut out = String::new();
        for Line { at, text, request, .. } in lock(&self.lines).iter() {
            write!(out, "{:9.3}  {text}", at.as_secs_f64()).ok();
            if let Some((uri, body)) = request {
                write!(out, "  {uri} {}", String::from_utf8_lossy(body)).ok();
            }
            out.push('\n');
        }
        out
    }
}
