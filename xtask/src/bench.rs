//! `cargo xtask bench`: pushdown against plain reads. The two alternate, because identical runs
//! on a shared machine can differ by half.

use anyhow::{Context, Result};

use crate::rig::{Figures, Rig, build_programs};
use crate::shell::Run;

const ROOM_PER_KEY_BYTES: u64 = 64;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The size of the store
    #[arg(long, default_value_t = 3_000_000, value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    keys: u64,
    /// The size of its nodes
    #[arg(long, default_value = "512")]
    node_size: String,
    /// How many lookups are in flight
    #[arg(long, value_delimiter = ',', default_value = "1,32")]
    depths: Vec<u32>,
    /// How many pairs of runs each figure is the median of
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one run
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let rig = Rig::start(
            &build_programs()?,
            (self.keys * ROOM_PER_KEY_BYTES).next_multiple_of(1 << 20),
        )?;
        let loaded = rig
            .client(["kv", "load"])
            .arg(rig.generate(self.keys)?)
            .args(["--node-size", &self.node_size])
            .read()?;
        println!("{loaded}, in memory, served with {}\n", rig.driver()?);
        println!(
            "| Depth | Plain, lookups/s | Pushed down, lookups/s | Ratio | Its range | Ratio / d | Plain p50, p99 µs | Pushed down p50, p99 µs | Steal |"
        );
        println!("|---|---|---|---|---|---|---|---|---|");
        for &depth in &self.depths {
            let before = processor_ticks()?;
            let round = |index: u16| {
                let plain_first = index.is_multiple_of(2);
                let (first, second) = (
                    rig.bench_kv(plain_first, depth, self.seconds)?,
                    rig.bench_kv(!plain_first, depth, self.seconds)?,
                );
                anyhow::Ok(if plain_first { [first, second] } else { [second, first] })
            };
            let rounds = (0..self.rounds).map(round).collect::<Result<Vec<_>>>()?;
            let after = processor_ticks()?;
            report(depth, &rounds, 100.0 * (after.0 - before.0) / (after.1 - before.1));
        }
        Ok(())
    }
}

fn report(depth: u32, rounds: &[[Figures; 2]], steal_percent: f64) {
    let sorted = |figure: &dyn Fn(&[Figures; 2]) -> f64| {
        let mut values: Vec<f64> = rounds.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let medians = |figure: fn(&Figures) -> f64| {
        [0, 1].map(|side| sorted(&|round| figure(&round[side]))[rounds.len() / 2])
    };
    let ratios = sorted(&|[plain, pushed]| pushed.ops_per_second / plain.ops_per_second);
    let (ratio, least, most) = (ratios[rounds.len() / 2], ratios[0], ratios[rounds.len() - 1]);
    let ([plain, pushed], p50, p99) =
        (medians(|it| it.ops_per_second), medians(|it| it.p50_us), medians(|it| it.p99_us));
    let [plain_latency, pushed_latency] =
        [0, 1].map(|side| format!("{:.0}, {:.0}", p50[side], p99[side]));
    let of_ideal = ratio / rounds[0][0].reads_per_op;
    println!(
        "| {depth} | {plain:.0} | {pushed:.0} | {ratio:.2} | {least:.2} to {most:.2} | {of_ideal:.2} | {plain_latency} | {pushed_latency} | {steal_percent:.1}% |"
    );
}

/// The time that the hypervisor has taken from this machine, and all its time.
pub(crate) fn processor_ticks() -> Result<(f64, f64)> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).take(8).filter_map(|it| it.parse().ok()).collect();
    Ok((*ticks.get(7).context("/proc/stat has no steal time")?, ticks.iter().sum()))
}
