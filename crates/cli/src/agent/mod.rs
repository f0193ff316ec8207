//! The commands that talk to `downstack-agent`, or run it.

pub(crate) mod run;
pub(crate) mod set;

use std::path::PathBuf;

use anyhow::{Result, bail};
use downstack_control::agent::{self, DEFAULT_SOCKET, Request, Response, Status};

#[derive(clap::Args)]
pub(crate) struct Socket {
    /// The agent's control socket
    #[arg(long, value_name = "PATH", env = "DOWNSTACK_AGENT_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
}

impl Socket {
    pub(crate) fn status(&self) -> Result<Status> {
        let Response::Status(status) = self.ask(&Request::Status)? else { bail!(UNEXPECTED) };
        Ok(status)
    }

    /// Returns the names of the cgroups that it changed.
    fn change(&self, request: &Request) -> Result<Vec<String>> {
        let Response::Changed(names) = self.ask(request)? else { bail!(UNEXPECTED) };
        Ok(names)
    }

    fn ask(&self, request: &Request) -> Result<Response> {
        match agent::ask(&self.socket, request)? {
            Response::Error(why) => bail!(why),
            response => Ok(response),
        }
    }
}

const UNEXPECTED: &str = "the agent answered another question";
