//! What tuning has found, as figures and as sentences.

use downstack_control::agent::Selector;
use downstack_control::{Size, Spec};
use serde::Serialize;

use super::detail::Detail;
use super::sample::{Misses, Sample};
use super::{CHECKED, Levels, Question, Split};
use crate::Survey;
use crate::recording::{Facts, Header};

/// Beyond these, the result comes with a doubt.
const MODEL_ERROR_MAX: f64 = 0.03;
const MAPPED_SHARE_MAX: f64 = 0.1;
const LOST_SHARE_MAX: f64 = 0.01;
/// A policy needs the cache to turn over about this often before it shows what it can do.
const TURNOVERS_MIN: f64 = 3.0;

/// The answer to a [`Question`].
#[derive(Serialize)]
pub struct Advice {
    /// As it was asked.
    pub memory_bytes: u64,
    /// The part of that which was not page cache in the recording.
    pub other_bytes: u64,
    /// The length of the trace.
    pub accesses: u64,
    /// The share of its pages that was simulated.
    pub sample: f64,
    /// What really happened, in the whole of a recording.
    pub recorded_miss_ratio: Option<f64>,
    /// As they were given.
    pub levels: Option<Levels>,
    /// The cheapest of `splits`.
    pub split: Option<Split>,
    /// Empty without `levels`.
    pub splits: Vec<Split>,
    /// There is none if the split leaves no page cache.
    #[serde(flatten)]
    pub verdict: Option<Verdict>,
    /// Reasons to trust it less.
    pub doubts: Vec<String>,
    #[serde(skip)]
    pub(super) detail: Option<Detail>,
}

/// Which policy the page cache should have.
#[derive(Serialize)]
pub struct Verdict {
    /// Whether `best` clearly does, in both parts of the trace.
    pub beats_kernel: bool,
    /// The share of the kernel's misses that it saves, in the part that was not searched.
    pub gain: f64,
    /// How many policies and settings were simulated.
    pub tried: usize,
    /// The first of `standings`.
    pub best: Score,
    /// By the model `linux`.
    pub kernel: Score,
    /// What no policy can beat over the whole trace. In a part of it, one may.
    pub belady: Score,
    /// The memory with which the kernel would miss as little as `best` does.
    pub kernel_needs_bytes: Option<u64>,
    /// That with which `best` would miss as much as the kernel does.
    pub policy_needs_bytes: Option<u64>,
    /// For the agent's file.
    pub configuration: Option<String>,
    /// In the order of the part that was searched.
    pub standings: Vec<Score>,
}

/// How one policy did, with the agent's headroom taken from its cache.
#[derive(Clone, Serialize)]
pub struct Score {
    /// With its settings.
    pub policy: Spec,
    /// In the part that was not searched.
    pub miss_ratio: f64,
    /// In the part that was, which starts cold.
    pub searched_miss_ratio: f64,
    /// In both.
    pub whole_miss_ratio: f64,
    #[serde(skip)]
    pub(super) misses: Misses,
}

pub(super) fn percent(ratio: f64) -> String {
    format!("{:.1}%", 100.0 * ratio)
}

impl Advice {
    pub(super) fn new(
        question: &Question,
        sample: &Sample,
        other_bytes: u64,
        facts: Option<&Facts>,
    ) -> Self {
        Self {
            memory_bytes: question.memory.0,
            other_bytes,
            accesses: sample.uses,
            sample: sample.share,
            recorded_miss_ratio: facts.and_then(Facts::miss_ratio),
            levels: question.levels,
            split: None,
            splits: Vec::new(),
            verdict: None,
            doubts: Vec::new(),
            detail: None,
        }
    }

    pub(super) fn add_doubts(&mut self, survey: &Survey, pages: u64, facts: Option<&Facts>) {
        let Some(Verdict { kernel, .. }) = &self.verdict else { return };
        let turnovers = kernel.whole_miss_ratio * self.accesses as f64 / pages as f64;
        if survey.distinct > pages && turnovers < TURNOVERS_MIN {
            self.doubts.push(format!(
                "The misses fill the cache only {turnovers:.1} times. A longer trace would tell more."
            ));
        }
        let Some(facts) = facts else { return };
        let share = |count: u64| count as f64 / facts.used_pages.max(1) as f64;
        let is_as_recorded = facts.limit_bytes() == Some(self.memory_bytes)
            && facts.used_pages == self.accesses
            && self.levels.is_none();
        if let Some(real) = self.recorded_miss_ratio.filter(|_| is_as_recorded)
            && (real - kernel.whole_miss_ratio).abs() > MODEL_ERROR_MAX
        {
            self.doubts.push(format!(
                "The recording missed {}, and the model of the kernel misses {}. Unless a policy was in charge, \
                 the cause is readahead that was never read, or files that another cgroup had cached.",
                percent(real),
                percent(kernel.whole_miss_ratio)
            ));
        }
        if share(facts.mapped_pages) > MAPPED_SHARE_MAX {
            self.doubts.push(format!(
                "{} of the accesses are page faults. A policy can neither see later uses of a mapped page nor evict it.",
                percent(share(facts.mapped_pages))
            ));
        }
        if share(facts.last.lost_events) > LOST_SHARE_MAX {
            self.doubts.push(format!("The recorder lost {} events.", facts.last.lost_events));
        }
    }

    /// The findings, a paragraph each.
    pub fn findings(&self) -> Vec<String> {
        let split = self.split.zip(self.splits.first().zip(self.splits.last()));
        let split = split.map(|(best, (none, all))| {
            format!(
                "Give {} to the application's cache, and leave {} to the page cache. An access then costs {:.2}, \
                 against {:.2} with all for the application and {:.2} with none.",
                Size(best.application_bytes),
                Size(best.kernel_bytes),
                best.cost,
                all.cost,
                none.cost
            )
        });
        split
            .into_iter()
            .chain(self.verdict.iter().flat_map(|it| it.findings(self.memory_bytes)))
            .collect()
    }

    /// What the figures rest on.
    pub fn method(&self) -> String {
        let Self { accesses, sample, .. } = *self;
        let mut text = format!("{accesses} accesses in {}", Size(self.memory_bytes));
        if self.other_bytes > 0 {
            text += &format!(", of which {} is not page cache", Size(self.other_bytes));
        }
        if sample < 1.0 {
            text += &format!(", estimated from {} of the pages", percent(sample));
        }
        text.extend(self.verdict.as_ref().map(|it| {
            format!(
                ". {} policies and settings were tried on the first {}%, and the figures are those of the rest, with the agent's headroom counted",
                it.tried, CHECKED.start
            )
        }));
        text + "."
    }

    /// The splits as a table, under its headings.
    pub fn split_rows(&self) -> Vec<Vec<String>> {
        let row = |it: &Split| {
            let sizes = [it.application_bytes, it.kernel_bytes].map(|it| Size(it).to_string());
            let hits = [it.application_hit_ratio, it.kernel_hit_ratio].map(percent);
            sizes.into_iter().chain(hits).chain([format!("{:.2}", it.cost)]).collect()
        };
        let headings =
            ["application", "page cache", "application's hits", "page cache's hits", "cost"];
        [headings.map(String::from).into()].into_iter().chain(self.splits.iter().map(row)).collect()
    }
}

impl Verdict {
    /// The first `count` of the standings and the two references, under their headings.
    pub fn rows(&self, count: usize) -> Vec<Vec<String>> {
        let row = |it: &Score| {
            let is_comparable = self.kernel.miss_ratio > 0.0 && it.policy != self.kernel.policy;
            let change = 100.0 * (it.miss_ratio / self.kernel.miss_ratio - 1.0);
            let change = if is_comparable { format!("{change:+.1}%") } else { String::new() };
            vec![
                it.policy.to_string(),
                percent(it.searched_miss_ratio),
                percent(it.miss_ratio),
                change,
            ]
        };
        let headings = ["policy", "misses, searched", "misses, checked", "against the kernel"];
        let scores = self.standings.iter().take(count).chain([&self.kernel, &self.belady]);
        [headings.map(String::from).into()].into_iter().chain(scores.map(row)).collect()
    }

    fn findings(&self, memory: u64) -> Vec<String> {
        let [best, kernel, belady] =
            [&self.best, &self.kernel, &self.belady].map(|it| it.miss_ratio);
        let (policy, memory) = (&self.best.policy, Size(memory));
        if !self.beats_kernel {
            let [searched, by_kernel] =
                [&self.best, &self.kernel].map(|it| percent(it.searched_miss_ratio));
            let doubt = (best < kernel).then(|| {
                format!(
                    " That is no clear gain in both parts of the trace: where it was searched, they miss {by_kernel} and {searched}."
                )
            });
            return vec![
                format!(
                    "Nothing beats the kernel, so leave it in charge. It misses {}, and the best policy, {policy}, {}.{}",
                    percent(kernel),
                    percent(best),
                    doubt.unwrap_or_default()
                ),
                format!("Belady's rule, which knows the future, misses {}.", percent(belady)),
            ];
        }
        let more = self.kernel_needs_bytes.map(|bytes| {
            format!(
                "For that hit ratio the kernel would need {} in place of {memory}.",
                Size(bytes)
            )
        });
        let less = self
            .policy_needs_bytes
            .map(|bytes| format!(" The policy has the kernel's with {}.", Size(bytes)));
        vec![
            format!(
                "{policy} reads {} less than the kernel: it misses {} against {}.",
                percent(self.gain),
                percent(best),
                percent(kernel)
            ),
            format!(
                "Belady's rule, which knows the future, misses {}. The policy is {:.1} points from that, and has come {:.0}% of the way from the kernel.",
                percent(belady),
                100.0 * (best - belady).max(0.0),
                100.0 * (kernel - best) / (kernel - belady.min(best))
            ),
            more.into_iter().chain(less).collect(),
        ]
    }
}

/// A rule for the agent's file. It names the recorded cgroup if there is one.
pub(super) fn configuration(policy: &Spec, header: Option<&Header>, uses_classes: bool) -> String {
    // A JSON string is a TOML string, but for DEL. Other controls could drive a terminal.
    let quoted = |text: &str| -> String {
        let json = serde_json::Value::from(text).to_string();
        json.chars()
            .map(|it| if it.is_control() { format!("\\u{:04x}", it as u32) } else { it.into() })
            .collect()
    };
    let cgroups = match header.map(|it| (&it.selector, &it.cgroup)) {
        Some((Some(Selector::Unit(unit)), _)) => format!("unit = {}", quoted(unit.as_str())),
        Some((Some(Selector::Pod(pod)), _)) => format!("pod = {}", quoted(pod.as_str())),
        Some((_, Some(path))) => format!("path = {}", quoted(path)),
        _ => "unit = \"your.service\"".into(),
    };
    let mut text = format!("[[cgroup]]\n{cgroups}\npolicy = {}\n", quoted(&policy.to_string()));
    match header {
        _ if !uses_classes => {}
        None => text += "# Add a [[cgroup.class]] that gives the same work its class here.\n",
        Some(header) => {
            for rule in &header.classes {
                text += &format!("\n[[cgroup.class]]\nnumber = {}\n", rule.number);
                for (key, values) in [
                    ("threads", Vec::from_iter(rule.threads.iter().map(|it| quoted(it.as_str())))),
                    ("tids", rule.tids.iter().map(u32::to_string).collect()),
                    ("files", rule.files.iter().map(|it| quoted(it.as_str())).collect()),
                ] {
                    text.extend(
                        (!values.is_empty()).then(|| format!("{key} = [{}]\n", values.join(", "))),
                    );
                }
            }
        }
    }
    text
}
