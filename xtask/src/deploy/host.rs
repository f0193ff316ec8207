//! Hands an order to `downstack-agent deploy`, here or over ssh.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail};
use downstack_control::deployed::Order;

/// ssh never asks a question, and gives up on a host that has been silent for a minute.
const SSH_OPTIONS: [&str; 4] =
    ["BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=4"];
const SSH_FAILED: i32 = 255;
const NOT_FOUND: i32 = 127;

#[derive(Clone)]
pub(super) enum Host {
    Local,
    Far(String),
}

#[derive(clap::Args)]
pub(super) struct Login {
    /// Become root with sudo, which on another host must not ask for a password
    #[arg(long)]
    sudo: bool,
    /// A configuration for ssh, in place of ~/.ssh/config
    #[arg(long, value_name = "FILE", requires = "host")]
    ssh_config: Option<PathBuf>,
    /// The agent's program on the hosts
    #[arg(long, value_name = "PATH", default_value = "downstack-agent")]
    agent: String,
}

impl Host {
    /// Prints what the host says, and returns whether the order has stood.
    pub(super) fn carry_out(&self, order: &Order, login: &Login) -> Result<bool> {
        let mut command = self.command(login);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.with_context(|| format!("cannot run {:?}", command.get_program()))?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipe")?;
        let (order, mut has_rolled_back) = (serde_json::to_vec(order)?, false);
        std::thread::scope(|scope| {
            // A host that does not read it says why, and fails.
            scope.spawn(move || input.write_all(&order));
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).replace(char::is_control, " ");
                has_rolled_back |= line.starts_with("rolled back");
                println!("{self}: {line}");
            }
        });
        let status = child.wait()?;
        match status.code() {
            Some(0) => Ok(true),
            Some(1) if has_rolled_back => Ok(false),
            Some(SSH_FAILED) => {
                bail!("ssh to {self} failed; a trial that was cut off undoes itself")
            }
            Some(NOT_FOUND) => {
                bail!("{self} has no {:?}; install it, or give --agent", login.agent)
            }
            _ => bail!("it failed on {self}, with {status}"),
        }
    }

    fn command(&self, login: &Login) -> Command {
        let Self::Far(destination) = self else {
            let mut command = Command::new(if login.sudo { "sudo" } else { &login.agent });
            command.args(["--", &login.agent].iter().filter(|_| login.sudo)).arg("deploy");
            return command;
        };
        let mut ssh = Command::new("ssh");
        ssh.args(login.ssh_config.iter().flat_map(|file| ["-F".as_ref(), file.as_os_str()]));
        ssh.args(SSH_OPTIONS.iter().flat_map(|option| ["-o", option]));
        let sudo = if login.sudo { "sudo -n -- " } else { "" };
        let line = format!("{sudo}'{}' deploy", login.agent.replace('\'', r"'\''"));
        ssh.args(["-T", "--", destination, &line]);
        ssh
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_odd = |it: char| it.is_whitespace() || it.is_control();
        match text.is_empty() || text.starts_with('-') || text.contains(is_odd) {
            true => Err("write a host as ssh takes it: NAME, USER@NAME or ssh://USER@NAME:PORT"),
            false => Ok(Self::Far(text.into())),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "this machine",
            Self::Far(destination) => destination,
        })
    }
}
