//! `downstack doctor`.

mod checks;

use anyhow::Result;
use serde::Serialize;

use crate::Verdict;
use crate::output::{Output, printable, wrapped};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Health {
    Ok,
    /// It works, and could work better or could not be tried.
    Note,
    Broken,
}

#[derive(Serialize)]
struct Finding {
    /// `target`, `host` or `agent`.
    role: &'static str,
    name: &'static str,
    health: Health,
    found: String,
    fix: Option<String>,
}

/// What a check has come to: a finding, or that with its health and its fix.
type Outcome = Result<String, (Health, String, String)>;
type Check = (&'static str, fn() -> Outcome);

const ROLES: [(&str, &str, &[Check]); 3] = [
    ("target", "To serve disks (downstack-target)", &checks::TARGET),
    ("host", "To mount a namespace, or push down on its files", &checks::HOST),
    ("agent", "To steer the page cache (downstack-agent, run, record)", &checks::AGENT),
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Only what this machine is for [default: all]
    #[arg(value_name = "ROLE", value_parser = ROLES.map(|it| it.0))]
    roles: Vec<String>,
}

impl Args {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        let (mut findings, mut parts) = (Vec::new(), Vec::new());
        for (role, title, checks) in ROLES
            .into_iter()
            .filter(|it| self.roles.is_empty() || self.roles.iter().any(|role| role == it.0))
        {
            let mut text = format!("{title}\n");
            for &(name, check) in checks {
                let (health, found, fix) = match check() {
                    Ok(found) => (Health::Ok, found, None),
                    Err((health, found, fix)) => (health, found, Some(fix)),
                };
                let mark = ["ok", "note", "BROKEN"][health as usize];
                text += &wrapped(&format!("  {mark:7}{name:13}"), &printable(&found));
                text.extend(fix.iter().map(|fix| wrapped(&format!("{:22}Fix: ", ""), fix)));
                findings.push(Finding { role, name, health, found, fix });
            }
            parts.push(text);
        }
        output.result(&findings, parts.join("\n").trim_end())?;
        Ok(if findings.iter().any(|it| it.health == Health::Broken) {
            Verdict::No
        } else {
            Verdict::Yes
        })
    }
}
