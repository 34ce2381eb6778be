//! One thing that `doctor` or `selftest` found. A warning or a failure cannot be made without its fix.

use crate::base::error::printable;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Worth knowing, and perhaps just as it should be.
    Note,
    Warn,
    Fail,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub found: String,
    pub fix: Option<String>,
}

impl Finding {
    pub fn ok(subject: &str, found: impl Into<String>) -> Self {
        Self { level: Level::Ok, subject: subject.into(), found: found.into(), fix: None }
    }

    pub fn new(level: Level, subject: &str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { level, fix: Some(fix.into()), ..Self::ok(subject, found) }
    }

    /// The library's sentences end in their cure, after a semicolon or a colon.
    pub fn from_error(level: Level, subject: &str, sentence: &str, other_fix: &str) -> Self {
        const VERBS: [&str; 13] = [
            "set ", "list ", "unset ", "check ", "give ", "install ", "see ", "raise ", "write ", "load ",
            "use ", "fill ", "widen ",
        ];
        let breaks = sentence
            .match_indices([';', ':'])
            .map(|(at, _)| (&sentence[..at], sentence[at + 1..].trim_start()));
        let split = breaks.into_iter().find(|(_, rest)| VERBS.iter().any(|verb| rest.starts_with(verb)));
        let (found, fix) = split.unwrap_or((sentence, other_fix));
        Self::new(level, subject, found, fix)
    }

    pub fn lines(&self) -> Vec<String> {
        const WIDTH: usize = 100;
        let level = ["ok", "note", "WARN", "FAIL"][self.level as usize];
        let head = format!("{level:<5} {:<9}", printable(&self.subject));
        let fix = self.fix.iter().map(|fix| (" ".repeat(head.len()), format!("fix: {fix}")));
        let mut lines = Vec::new();
        for (mut line, text) in [(head.clone(), self.found.clone())].into_iter().chain(fix) {
            for word in printable(&text).split(' ') {
                if line.len() > head.len() && line.len() + word.len() >= WIDTH {
                    lines.push(std::mem::replace(&mut line, " ".repeat(head.len())));
                }
                line = line + " " + word;
            }
            lines.push(line);
        }
        lines
    }
}
