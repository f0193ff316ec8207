//! `downstack-target`: serves files, block devices and memory over NVMe/TCP.

mod args;
mod nvmet;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use downstack_target::{Config, Target};
use tokio::signal::unix::{SignalKind, signal};

use self::args::Args;

fn main() -> ExitCode {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_max_level(args.log_level)
        .log_internal_errors(false)
        .init();
    run(&args).map_or_else(
        |error| {
            let _ = writeln!(std::io::stderr(), "downstack-target: {error:#}");
            ExitCode::from(2)
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Result<()> {
    if let Some(source) = &args.import_nvmet {
        return nvmet::print(source);
    }
    let config = args.config()?;
    if args.check {
        Target::check(&config)?;
        return Ok(writeln!(std::io::stdout(), "the configuration is valid")?);
    }

    let signals = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let listen_for = |kind| signals.block_on(async { signal(kind) });
    let (mut hangup, mut terminate) =
        (listen_for(SignalKind::hangup())?, listen_for(SignalKind::terminate())?);
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    // With a handler, a write past RLIMIT_FSIZE fails instead of ending the process.
    let _file_too_large = listen_for(SignalKind::from_raw(libc::SIGXFSZ))?;

    let mut target = Target::start(&config)?;
    tracing::info!("serving with {}", target.driver());
    announce(&target, &config);
    while signals.block_on(async {
        tokio::select! {
            _ = hangup.recv() => true,
            _ = terminate.recv() => false,
            _ = interrupt.recv() => false,
        }
    }) {
        match args.config().and_then(|config| Ok(target.reload(&config)?)) {
            Ok(()) => tracing::info!("reloaded the configuration"),
            Err(error) => tracing::error!("keeping the old configuration: {error:#}"),
        }
    }
    tracing::info!("stopping");
    Ok(target.stop()?)
}

/// Prints each namespace's URL, which is also the sign that the target is ready.
fn announce(target: &Target, config: &Config) {
    for (listener, bound) in config.listeners_or_default().iter().zip(target.addresses()) {
        tracing::info!("listening on {bound}");
        for subsystem in config.subsystems.iter().filter(|it| it.is_served_at(listener.address)) {
            for namespace in &subsystem.namespaces {
                // A target whose output is closed serves all the same.
                let _ = writeln!(
                    std::io::stdout(),
                    "nvme+tcp://{bound}/{}/{}",
                    subsystem.nqn,
                    namespace.nsid()
                );
            }
        }
    }
}
