//! A runtime's figures, for Prometheus.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};
use tidemill_runtime::{Event, JobId, Observer, Runtime};

/// Each name makes series of its own, so further groups are counted together.
const GROUPS_MAX: usize = 256;

type Labels = [(&'static str, String); 2];

/// Times a runtime's jobs, and writes its figures in the OpenMetrics text format. Give it to
/// [`Builder::observer`](tidemill_runtime::Builder::observer). Clones share it.
///
/// ```
/// use tidemill::{Metrics, Runtime};
///
/// let metrics = Metrics::new();
/// let runtime = Runtime::builder().memory_limit("1GiB").observer(metrics.clone()).build()?;
/// assert!(metrics.encode(&runtime).contains("tidemill_memory_limit_bytes 1073741824"));
/// # Ok::<(), tidemill::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Metrics {
    jobs: Family<Labels, Histogram, fn() -> Histogram>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Debug, Default)]
struct Seen {
    running: HashSet<JobId>,
    groups: HashSet<String>,
}

impl Metrics {
    /// The media type of what [`encode`](Self::encode) writes.
    pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

    /// With no jobs counted.
    pub fn new() -> Self {
        let from_a_millisecond_to_days = || Histogram::new(exponential_buckets(0.001, 4.0, 15));
        Self {
            jobs: Family::new_with_constructor(from_a_millisecond_to_days),
            seen: Arc::default(),
        }
    }

    /// Adds the figures as they are now to a registry that is made for one scrape.
    pub fn register(&self, runtime: &Runtime, registry: &mut Registry) {
        let (registry, stats) = (registry.sub_registry_with_prefix("tidemill"), runtime.stats());
        let help = "The time from submitting a job to its end, by its group and how it ended";
        registry.register_with_unit("job_duration", help, Unit::Seconds, self.jobs.clone());
        let gauges = [
            (
                "jobs_running",
                "Jobs that have started and not ended",
                self.seen.lock().running.len() as u64,
            ),
            ("threads", "How many tasks run at once", runtime.threads() as u64),
            ("memory_limit_bytes", "The memory limit", runtime.memory_limit()),
            ("leased_bytes", "The memory that jobs and their results hold", stats.leased_bytes),
            ("spilled_bytes", "What is in the spill directory", stats.spill.bytes),
        ];
        for (name, help, value) in gauges {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let counters = [
            ("tasks", "Tasks that have finished", stats.tasks),
            ("task_retries", "Attempts that were repeated", stats.retries),
            ("tasks_restored", "Tasks that came from a checkpoint", stats.restored),
            ("spill_written_bytes", "All that has been spilled", stats.spill.written_bytes),
        ];
        for (name, help, value) in counters {
            registry.register(name, help, ConstCounter::new(value));
        }
    }

    /// The answer to a scrape.
    pub fn encode(&self, runtime: &Runtime) -> String {
        let (mut registry, mut text) = (Registry::default(), String::new());
        self.register(runtime, &mut registry);
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string grows");
        text
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Observer for Metrics {
    fn observe(&self, event: &Event<'_>) {
        match *event {
            Event::JobStarted { job, .. } => _ = self.seen.lock().running.insert(job),
            Event::JobEnded { job, group, duration, failure } => {
                let (mut seen, mut group) = (self.seen.lock(), group.unwrap_or_default());
                seen.running.remove(&job);
                if seen.groups.len() < GROUPS_MAX {
                    seen.groups.insert(group.into());
                } else if !seen.groups.contains(group) {
                    group = "(others)";
                }
                let outcome = failure.map_or("finished".into(), |error| {
                    format!("{:?}", error.kind()).to_lowercase()
                });
                let labels = [("group", group.into()), ("outcome", outcome)];
                self.jobs.get_or_create(&labels).observe(duration.as_secs_f64());
            }
            _ => {}
        }
    }

    fn wants_tasks(&self) -> bool {
        false
    }
}
