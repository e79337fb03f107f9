//! The results of checks, each with a remedy where something is amiss.

use serde::Serialize;

use crate::cli::screen::{BAD, BOLD, DIM, GOOD, WARN, paint, wrap};
use crate::util::text;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Note,
    Warn,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    remedy: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
}

impl Findings {
    pub fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.findings.push(Finding { check, level: Level::Ok, message: message.into(), remedy: None });
    }

    pub fn add(&mut self, level: Level, check: &'static str, message: impl Into<String>, remedy: impl Into<String>) {
        self.findings.push(Finding { check, level, message: message.into(), remedy: Some(remedy.into()) });
    }

    pub fn has_failed(&self) -> bool {
        self.findings.iter().any(|finding| finding.level == Level::Fail)
    }

    pub fn draw(&self, width: usize) -> String {
        let line = |finding: &Finding| {
            let level = match finding.level {
                Level::Ok => paint(GOOD, "ok  "),
                Level::Note => paint(DIM, "note"),
                Level::Warn => paint(WARN, "warn"),
                Level::Fail => paint(BAD, "FAIL"),
            };
            let paragraph = |label: &str, words: &str| wrap(label, &text::bounded(words, 4096), width);
            let remedy = finding.remedy.as_ref().map(|remedy| paragraph(&format!("{:18}-> ", ""), remedy));
            paragraph(&format!("{level}  {}", paint(BOLD, format!("{:12}", finding.check))), &finding.message)
                + &remedy.unwrap_or_default()
        };
        self.findings.iter().map(line).collect()
    }
}
