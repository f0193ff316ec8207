//! The flags of every command that talks to a target.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use downstack_client::blocking::Namespace;
use downstack_client::{Digests, Nqn, Options, Url};
use downstack_control::read_secret;

const HEADING: &str = "Connection";

#[derive(clap::Args)]
pub(crate) struct Connection {
    /// nvme+tcp://HOST[:PORT][/NQN[/NSID]]
    url: Url,
    /// This host's name [default: the one in /etc/nvme/hostnqn]
    #[arg(long, value_name = "NQN", help_heading = HEADING)]
    host_nqn: Option<Nqn>,
    /// A file with this host's secret, as `nvme gen-dhchap-key` prints it
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    secret_file: Option<PathBuf>,
    /// A file with the secret that the target must prove that it has
    #[arg(long, value_name = "FILE", requires = "secret_file", help_heading = HEADING)]
    controller_secret_file: Option<PathBuf>,
    /// Protect each header with a CRC32C
    #[arg(long, help_heading = HEADING)]
    header_digest: bool,
    /// Protect all data with a CRC32C
    #[arg(long, help_heading = HEADING)]
    data_digest: bool,
    /// Seconds that one command may take; connecting may take as long, up to 10
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds, help_heading = HEADING)]
    timeout: Duration,
}

/// Reads a time from a millisecond to a day.
pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number of seconds from 0.001 to 86400")
}

impl Connection {
    pub(crate) fn open(&self) -> Result<Namespace> {
        self.open_with(Options::default())
    }

    pub(crate) fn open_with(&self, mut options: Options) -> Result<Namespace> {
        let secret = |path: &Option<PathBuf>| {
            path.as_ref()
                .map(|path| read_secret(path).with_context(|| path.display().to_string()))
                .transpose()
        };
        (options.secret, options.controller_secret) =
            (secret(&self.secret_file)?, secret(&self.controller_secret_file)?);
        options.host_nqn = self.host_nqn.clone();
        options.digests = Digests { header: self.header_digest, data: self.data_digest };
        options.timeout = self.timeout;
        options.connect_timeout = options.connect_timeout.min(self.timeout);
        options.reconnect_time = options.reconnect_time.min(self.timeout);
        Ok(Namespace::connect(&self.url, &options)?)
    }
}
