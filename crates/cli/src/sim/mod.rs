//! `downstack sim`.

mod input;
mod report;
mod save;
pub(crate) mod trace;
pub(crate) mod tune;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use downstack_control::{Size, Spec};
use downstack_sim::{Outcome, Plan, Survey};

use self::input::Input;
use self::report::Row;
use self::save::Destination;
use crate::Verdict;
use crate::output::{Output, note};

const USUAL_PERCENTS: [f64; 6] = [1.0, 2.0, 5.0, 10.0, 20.0, 50.0];
/// Before room is reserved for a larger cache, the trace is counted, in case it needs far less.
const UNCOUNTED_PAGES_MAX: u64 = 1 << 25;
/// With fewer pages in a sampled cache, the estimate is often a point or more out.
const SAMPLED_PAGES_MIN: f64 = 1000.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The policies, as in lru,s3fifo:small=0.2; `all` is every one [default: all but belady]
    #[arg(long, short, value_name = "POLICY,...")]
    policy: Vec<String>,
    /// The sizes of the cache, in pages
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = input::count)]
    pages: Vec<u64>,
    /// The same in bytes, or in percent of the trace's distinct pages [default: 1%,2%,5%,10%,20%,50%]
    #[arg(long, short, value_name = "SIZE,...", value_delimiter = ',', value_parser = cache_size)]
    size: Vec<CacheSize>,
    /// Estimate from this share of the pages, as in 0.01 or 1%
    #[arg(long, value_name = "SHARE", value_parser = share)]
    sample: Option<f64>,
    /// How many threads to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Print the result as CSV
    #[arg(long)]
    csv: bool,
    /// Draw the miss-ratio curves, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    input: input::Flags,
}

#[derive(Clone, Copy)]
enum CacheSize {
    Bytes(Size),
    Percent(f64),
}

fn cache_size(text: &str) -> Result<CacheSize, String> {
    match text.trim().strip_suffix('%').map(|number| number.trim().parse()) {
        Some(Ok(percent)) if percent > 0.0 && percent <= 1000.0 => Ok(CacheSize::Percent(percent)),
        Some(_) => Err("a percentage is above 0 and at most 1000".into()),
        None => text.parse().map(CacheSize::Bytes).map_err(|error| format!("{error}, or like 10%")),
    }
}

fn share(text: &str) -> Result<f64, std::num::ParseFloatError> {
    text.strip_suffix('%')
        .map_or_else(|| text.parse(), |percent| Ok(percent.parse::<f64>()? / 100.0))
}

fn policies(lists: &[String]) -> Result<Vec<Spec>> {
    let every = || {
        downstack_sim::policies().into_iter().chain(downstack_sim::references()).map(|it| it.name())
    };
    let mut specs = Vec::new();
    if lists.is_empty() {
        specs =
            Spec::list(&every().filter(|&name| name != "belady").collect::<Vec<_>>().join(","))?;
    }
    for list in lists {
        for spec in Spec::list(list)? {
            match spec.name() {
                "all" => specs.extend(
                    spec.allow(&[]).and(Spec::list(&every().collect::<Vec<_>>().join(",")))?,
                ),
                _ => specs.push(spec),
            }
        }
    }
    Ok(specs)
}

fn without_repeats<T: PartialEq>(items: Vec<T>) -> Vec<T> {
    items.into_iter().fold(Vec::new(), |mut kept, item| {
        if !kept.contains(&item) {
            kept.push(item);
        }
        kept
    })
}

/// The sizes in pages, and the trace's survey if one was needed.
fn sizes(
    mut pages: Vec<u64>,
    sizes: &[CacheSize],
    page_size: Size,
    input: &mut Input,
) -> Result<(Vec<u64>, Option<Survey>)> {
    let usual = USUAL_PERCENTS.map(CacheSize::Percent);
    let sizes = if pages.is_empty() && sizes.is_empty() { &usual } else { sizes };
    let mut needs_survey = pages.iter().any(|&pages| pages > UNCOUNTED_PAGES_MAX);
    for size in sizes {
        if let CacheSize::Bytes(bytes) = size {
            ensure!(
                *bytes >= page_size,
                "--size {bytes} is less than a page; give a unit, as in 64MiB, or use --pages"
            );
        }
        needs_survey |= !matches!(size, CacheSize::Bytes(bytes) if bytes.0 / page_size.0 <= UNCOUNTED_PAGES_MAX);
    }
    let survey = needs_survey
        .then(|| input.keep().and_then(|()| input.read("counting", Survey::of)))
        .transpose()?;
    pages.extend(sizes.iter().map(|size| match size {
        CacheSize::Bytes(bytes) => bytes.0 / page_size.0,
        CacheSize::Percent(percent) => {
            ((survey.unwrap_or_default().distinct as f64 * percent / 100.0) as u64).max(1)
        }
    }));
    Ok((without_repeats(pages), survey))
}

impl Args {
    pub(crate) fn run(self, output: Output) -> Result<Verdict> {
        ensure!(!(self.csv && output.json), "give --csv or --json, and not both");
        ensure!(
            self.plot.as_ref().is_none_or(|it| it.as_os_str() != "-"),
            "--plot needs a file, since the results are on standard output"
        );
        if let Some(path) = &self.plot {
            ensure!(
                path.extension().is_none_or(|it| it.eq_ignore_ascii_case("svg")),
                "--plot draws SVG, so name the file {}",
                path.with_extension("svg").display()
            );
        }
        let (policies, page_size) = (policies(&self.policy)?, self.input.page_size);
        let plan_for =
            |pages: &[u64]| Plan::new(&policies, pages)?.sample(self.sample.unwrap_or(1.0));
        // Mistakes in the flags are reported before the trace is counted.
        plan_for(&self.pages)?;
        let mut input = self.input.open()?;
        let plot = self.plot.map(|path| Destination::open(&path, &input)).transpose()?;
        let (pages, survey) = sizes(self.pages.clone(), &self.size, page_size, &mut input)?;
        let plan = survey.iter().fold(plan_for(&pages)?, Plan::fitted_to);

        let sample = self.sample.filter(|&share| share < 1.0);
        if let (Some(share), Some(&least)) = (sample, pages.iter().min()) {
            note(format_args!("sampling {}, so the misses are estimates", report::percent(share)));
            if least as f64 * share < SAMPLED_PAGES_MIN {
                note(format_args!(
                    "a cache of {least} pages has under {SAMPLED_PAGES_MIN} in this sample, so its estimate is rough"
                ));
            }
        }
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads.map_or(0, usize::from))
            .build()?;
        let outcomes = input.read("replaying", |trace| threads.install(|| plan.run(trace)))?;

        let rows: Vec<_> = outcomes.iter().filter_map(|outcome| Row::of(outcome, sample)).collect();
        output.result(
            &rows,
            if self.csv { report::csv(&rows) } else { report::text(&rows, page_size) },
        )?;
        if let Some(plot) = plot.filter(|_| !rows.is_empty()) {
            let mut title = input.name.rsplit('/').next().unwrap_or_default().to_owned();
            title
                .extend(sample.map(|share| format!(", estimated from {}", report::percent(share))));
            let svg = downstack_sim::plot(
                &title,
                &outcomes,
                self.pages.is_empty().then_some(page_size.0),
            )?;
            plot.save(|file| Ok(file.write_all(svg.as_bytes())?))?;
        }
        for Outcome { policy, pages, misses, .. } in &outcomes {
            if let Err(failure) = misses {
                note(format_args!("{policy}, with {pages} pages: {failure}"));
            }
        }
        if rows.len() < outcomes.len() {
            bail!("{} of the {} results are missing", outcomes.len() - rows.len(), outcomes.len());
        }
        Ok(Verdict::Yes)
    }
}
