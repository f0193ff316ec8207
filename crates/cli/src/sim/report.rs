//! A simulation's results, as a table, JSON or CSV.

use downstack_control::Size;
use downstack_sim::Outcome;
use serde::Serialize;

use crate::output::{grouped, table};

#[derive(Serialize)]
pub(super) struct Row<'a> {
    policy: &'a str,
    pages: u64,
    accesses: u64,
    misses: u64,
    /// If `misses` is an estimate, the share of the pages that it rests on.
    #[serde(skip_serializing_if = "Option::is_none")]
    sample: Option<f64>,
}

impl<'a> Row<'a> {
    pub(super) fn of(outcome: &'a Outcome, sample: Option<f64>) -> Option<Self> {
        let Outcome { policy, pages, accesses, misses: Ok(misses), .. } = outcome else {
            return None;
        };
        Some(Self { policy, pages: *pages, accesses: *accesses, misses: *misses, sample })
    }

    fn ratio(&self) -> f64 {
        self.misses as f64 / self.accesses as f64
    }
}

/// A policy's label holds only names and numbers that were checked, so nothing needs quotes.
pub(super) fn csv(rows: &[Row<'_>]) -> String {
    let is_sampled = rows.iter().any(|row| row.sample.is_some());
    let mut text = format!(
        "policy,pages,accesses,misses,miss_ratio{}",
        if is_sampled { ",sample" } else { "" }
    );
    for row @ Row { policy, pages, accesses, misses, sample } in rows {
        text += &format!("\n{policy},{pages},{accesses},{misses},{:.6}", row.ratio());
        text.extend(sample.map(|share| format!(",{share}")));
    }
    text
}

/// For each size, the policies from the best to the worst.
pub(super) fn text(rows: &[Row<'_>], page_size: Size) -> String {
    let Some(first) = rows.first() else { return "no policy has a result".into() };
    let mut sorted: Vec<_> = rows.iter().collect();
    sorted.sort_by_key(|row| (row.pages, row.misses));
    let linux = |pages| {
        rows.iter().find(|row| row.policy == "linux" && row.pages == pages && row.misses > 0)
    };
    let has_linux = linux(first.pages).is_some();
    let headings = ["size", "pages", "policy", "misses", "miss ratio", "against linux"];
    let mut cells =
        vec![headings[..5 + usize::from(has_linux)].iter().map(|&it| it.into()).collect()];
    for group in sorted.chunk_by(|a, b| a.pages == b.pages) {
        if cells.len() > 1 && group.len() > 1 {
            cells.push(Vec::new());
        }
        cells.extend(group.iter().map(|row| {
            let size = Size(row.pages * page_size.0).to_string();
            let ratio = format!("{:.2}%", 100.0 * row.ratio());
            let change = linux(row.pages).filter(|_| row.policy != "linux").map(|linux| {
                format!("{:+.1}%", 100.0 * (row.misses as f64 / linux.misses as f64 - 1.0))
            });
            [size, grouped(row.pages), row.policy.into(), grouped(row.misses), ratio]
                .into_iter()
                .chain(change)
                .collect()
        }));
    }
    let estimate = first
        .sample
        .map(|share| format!(" Misses are estimated from a sample of {}.", percent(share)));
    format!(
        "{}\n\n{} accesses, from a cold start.{}",
        table(&cells, 3),
        grouped(first.accesses),
        estimate.unwrap_or_default()
    )
}

pub(super) fn percent(share: f64) -> String {
    format!("{}% of the pages", (share * 1e8).round() / 1e6)
}
