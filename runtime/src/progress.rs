//! A progress bar on standard error.

use indicatif::{ProgressDrawTarget, ProgressStyle, TermLike};
use parking_lot::Mutex;
use tidemill_spill::Bytes;

use crate::{Event, Observer, Progress};

/// Draws tasks done, time left, memory and spill. It draws nothing when standard error is not a
/// terminal, and clears itself when the work ends.
#[derive(Debug)]
pub struct ProgressBar {
    bar: indicatif::ProgressBar,
    shown: Mutex<bool>,
}

impl ProgressBar {
    /// A bar on standard error.
    pub fn new() -> Self {
        Self::with_target(ProgressDrawTarget::stderr())
    }

    /// A bar on another terminal.
    pub fn on(terminal: impl TermLike + 'static) -> Self {
        Self::with_target(ProgressDrawTarget::term_like(Box::new(terminal)))
    }

    fn with_target(target: ProgressDrawTarget) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {eta} left, {msg}");
        let bar = indicatif::ProgressBar::with_draw_target(None, target);
        Self { bar: bar.with_style(style.expect("a valid template")), shown: false.into() }
    }

    /// Shows `progress`.
    pub fn update(&self, progress: &Progress) {
        let mut shown = self.shown.lock();
        match (std::mem::replace(&mut *shown, !progress.ended), progress.ended) {
            (false, true) => return,
            (true, true) => return self.bar.finish_and_clear(),
            (false, false) => self.bar.reset(),
            (true, false) => {}
        }
        self.bar.update(|state| {
            state.set_len(progress.tasks_total);
            state.set_pos(progress.tasks_done);
        });
        self.bar.set_message(format!(
            "memory {} of {}, {} spilled",
            Bytes(progress.memory_bytes),
            Bytes(progress.limit_bytes),
            Bytes(progress.spilled_bytes)
        ));
    }
}

impl Default for ProgressBar {
    fn default() -> Self {
        Self::new()
    }
}

impl Observer for ProgressBar {
    fn observe(&self, event: &Event<'_>) {
        if let Event::Progress(progress) = event {
            self.update(progress);
        }
    }

    fn wants_tasks(&self) -> bool {
        false
    }
}
