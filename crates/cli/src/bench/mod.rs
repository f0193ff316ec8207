//! `downstack bench`: keeps a number of operations in flight for a while, and reports on them.

mod io;
mod kv;

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use downstack_client::Options;
use hdrhistogram::Histogram;
use serde::Serialize;
use tokio::task::{JoinSet, LocalSet};

use crate::Verdict;
use crate::connect::{Connection, Opened, seconds};
use crate::output::Output;

/// The warm-up is this share of the run, up to a second.
const WARM_UP_DIVISOR: u32 = 10;
pub(crate) const LATENCY_NANOS_MAX: u64 = 3_600_000_000_000;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Measure plain reads or writes
    Io(io::Args),
    /// Measure lookups of random keys in the store that is there
    Kv(kv::Args),
}

impl Command {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        let report = match self {
            Self::Io(args) => args.run(),
            Self::Kv(args) => args.run(),
        }?;
        output.result(&report, &report)?;
        Ok(Verdict::Yes)
    }
}

/// The flags that every benchmark has.
#[derive(clap::Args)]
struct Load {
    #[command(flatten)]
    connection: Connection,
    /// Operations in flight, over all the queues
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4096))]
    depth: u16,
    /// Queues, each a TCP connection [default: one for every 128 of depth]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    queues: Option<u16>,
    /// Spin for about this many microseconds for each completion before sleeping; only with one queue
    #[arg(long, value_name = "N", default_value_t = 0)]
    poll_us: u64,
    /// How long to measure, after a short warm-up
    #[arg(long, value_name = "S", default_value = "5", value_parser = seconds)]
    seconds: Duration,
}

#[derive(Serialize)]
struct Report {
    ops: u64,
    seconds: f64,
    depth: u16,
    queues: usize,
    ops_per_second: f64,
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    /// Reads of the disk, wherever they are issued.
    reads_per_op: f64,
    round_trips_per_op: f64,
    /// On the network, both ways.
    bytes_per_op: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    mib_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pushed_down: Option<bool>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "throughput  {:.0} ops/s", self.ops_per_second)?;
        if let Some(rate) = self.mib_per_second {
            write!(f, ", {rate:.1} MiB/s")?;
        }
        writeln!(f, " at depth {} on {} queue(s)", self.depth, self.queues)?;
        writeln!(
            f,
            "latency     p50 {:.1} us, p99 {:.1} us, p99.9 {:.1} us",
            self.p50_us, self.p99_us, self.p999_us
        )?;
        let (reads, trips, bytes) = (self.reads_per_op, self.round_trips_per_op, self.bytes_per_op);
        write!(
            f,
            "each op     {reads:.2} reads, {trips:.2} round trips, {bytes:.0} bytes on the wire"
        )
    }
}

/// What the operations of one run have come to.
struct Tally {
    latency: Histogram<u64>,
    reads: u64,
}

impl Load {
    fn queues(&self) -> usize {
        self.queues.map_or(usize::from(self.depth).div_ceil(Options::default().depth), usize::from)
    }

    fn connect(&self) -> Result<Opened> {
        let mut options = Options::default();
        (options.queues, options.poll_time) = (self.queues(), Duration::from_micros(self.poll_us));
        options.depth = options.depth.max(usize::from(self.depth).div_ceil(options.queues));
        self.connection.open_with(options)
    }

    /// Runs `op`, which returns how many reads it took, all on this thread.
    fn measure(
        &self,
        disk: &Opened,
        op: impl AsyncFn() -> Result<u64> + 'static,
    ) -> Result<Report> {
        let op = Rc::new(op);
        let run = |time: Duration| {
            disk.block_on(LocalSet::new().run_until(keep_busy(&op, self.depth, time)))
        };
        run((self.seconds / WARM_UP_DIVISOR).min(Duration::from_secs(1)))?;

        let (before, started) = (disk.traffic(), Instant::now());
        let Tally { latency, reads } = run(self.seconds)?;
        let (seconds, traffic) = (started.elapsed().as_secs_f64(), disk.traffic() - before);
        let each = |total: u64| total as f64 / latency.len() as f64;
        let micros = |quantile| latency.value_at_quantile(quantile) as f64 / 1000.0;
        Ok(Report {
            ops: latency.len(),
            seconds,
            depth: self.depth,
            queues: disk.namespace().map_or(self.queues(), |disk| disk.as_async().queues()),
            ops_per_second: latency.len() as f64 / seconds,
            p50_us: micros(0.5),
            p99_us: micros(0.99),
            p999_us: micros(0.999),
            reads_per_op: each(reads),
            round_trips_per_op: each(traffic.round_trips),
            bytes_per_op: each(traffic.bytes_sent + traffic.bytes_received),
            mib_per_second: None,
            pushed_down: None,
        })
    }
}

async fn keep_busy(
    op: &Rc<impl AsyncFn() -> Result<u64> + 'static>,
    depth: u16,
    time: Duration,
) -> Result<Tally> {
    let tally = Rc::new(RefCell::new(Tally {
        latency: Histogram::new_with_max(LATENCY_NANOS_MAX, 3)?,
        reads: 0,
    }));
    let (end, mut tasks) = (Instant::now() + time, JoinSet::<Result<()>>::new());
    for _ in 0..depth {
        let (op, tally) = (Rc::clone(op), Rc::clone(&tally));
        tasks.spawn_local(async move {
            let mut now = Instant::now();
            loop {
                let reads = op().await?;
                let started = std::mem::replace(&mut now, Instant::now());
                let mut tally = tally.borrow_mut();
                tally.latency.saturating_record((now - started).as_nanos() as u64);
                tally.reads += reads;
                if now >= end {
                    return Ok(());
                }
            }
        });
    }
    while let Some(finished) = tasks.join_next().await {
        finished??;
    }
    Ok(Rc::into_inner(tally).expect("every task has ended").into_inner())
}
