//! `cargo xtask`: the demo, the tests, the benchmarks, the fuzzers, the eBPF build, packages and
//! deployment.

mod bench;
mod bench_agent;
mod bench_ranges;
mod bench_rocksdb;
mod bench_sim;
mod bpf;
mod demo;
mod deploy;
mod fuzz;
mod new_function;
mod new_policy;
mod package;
mod rig;
mod rocksdb;
mod shell;
mod test;
mod tools;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Start a target, load a store, compare lookups with pushdown and without, and compare policies
    Demo(demo::Args),
    /// Run the lints and every test that this machine allows
    Test(test::Args),
    /// Measure the target, the client and pushdown, as docs/performance.md does
    Bench(bench::Args),
    /// Measure scans and sums against plain reads, as docs/performance.md does
    BenchRanges(bench_ranges::Args),
    /// Measure RocksDB with pushdown and without, as docs/performance.md does
    BenchRocksdb(bench_rocksdb::Args),
    /// Measure the simulator against libCacheSim, as docs/performance.md does
    BenchSim(bench_sim::Args),
    /// Measure the agent against the kernel, as docs/performance.md does
    BenchAgent(bench_agent::Args),
    /// Compare what `tune` predicts with live runs, and `auto` with fixed policies
    BenchTune(bench_agent::tuning::Args),
    /// Build and test a policy or a function, and put it on trial on each host in turn
    Deploy(deploy::Args),
    /// Make Debian packages and a tarball
    Package(package::Args),
    /// Start a pushdown function of your own, in a crate of its own
    NewFunction(new_function::Args),
    /// Start an eviction policy of your own
    NewPolicy(new_policy::Args),
    /// Run a fuzzer
    Fuzz(fuzz::Args),
    /// Build the committed eBPF objects from their Rust source
    BuildBpf {
        /// Only check that they are current
        #[arg(long)]
        check: bool,
        /// Build those of your own crate instead, and put them in its folder
        #[arg(long = "crate", value_name = "DIR", conflicts_with = "check")]
        folder: Option<std::path::PathBuf>,
    },
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::from(2)
    })
}

fn run(task: Task) -> anyhow::Result<ExitCode> {
    match task {
        Task::Demo(args) => args.run(),
        Task::Test(args) => args.run(),
        Task::Bench(args) => args.run(),
        Task::BenchRanges(args) => args.run(),
        Task::BenchRocksdb(args) => args.run(),
        Task::BenchSim(args) => args.run(),
        Task::BenchAgent(args) => args.run(),
        Task::BenchTune(args) => args.run(),
        Task::Deploy(args) => return args.run(),
        Task::Package(args) => args.run(),
        Task::NewFunction(args) => args.run(),
        Task::NewPolicy(args) => args.run(),
        Task::Fuzz(args) => args.run(),
        Task::BuildBpf { check: true, .. } => bpf::check(),
        Task::BuildBpf { folder: Some(folder), .. } => bpf::build_crate(&folder),
        Task::BuildBpf { .. } => bpf::build(),
    }
    .map(|()| ExitCode::SUCCESS)
}
