//! A simulated process: the tasks that one run of an [`App`] has spawned.
//!
//! Each task is polled with its process in a task-local, which is how the framework's code finds
//! its [`Host`]. No task is polled while its process is frozen, or after it has ended.

use std::future::{pending, poll_fn};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{Context, Poll, Waker, ready};

use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};
use tracing::level_filters::LevelFilter;

use super::host::Host;
use crate::app::signals::Signals;
use crate::{App, Locked};

/// The exit codes that a shell reports after a panic, a SIGKILL and a SIGTERM.
const PANICKED: u8 = 101;
const KILLED: u8 = 137;
const TERMINATED: u8 = 143;

tokio::task_local! {
    static CURRENT: Arc<State>;
}

/// How a [`Process`] ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exit {
    /// As the real program's. It is 101 if any of its tasks panicked.
    pub code: u8,
    /// All that it wrote to standard output.
    pub stdout: String,
    /// The error or the panic that ended it.
    pub error: Option<String>,
}

/// A running program, from [`Host::start`]. Awaiting it gives its [`Exit`]. Dropping it is a crash:
/// none of its tasks runs again.
#[must_use = "dropping a process kills it"]
pub struct Process {
    state: Arc<State>,
    ended: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl Process {
    pub(super) fn start(host: Host, app: App, arguments: Vec<String>) -> Self {
        let state = Arc::new(State {
            host,
            secrets: Mutex::default(),
            signals: OnceLock::new(),
            log_level: OnceLock::new(),
            frozen: Mutex::default(),
            exit: Mutex::default(),
            ended: CancellationToken::new(),
        });
        let (own, ended) = (state.clone(), state.ended.clone());
        let main = run_as(Some(state.clone()), async move {
            match app.execute(&arguments).await {
                Ok(code) => own.end(number(code), None),
                Err(error) => own.end(1, Some(error.to_string())),
            }
        });
        tokio::task::spawn_local(ended.clone().run_until_cancelled_owned(main));
        Self { state, ended: Box::pin(ended.cancelled_owned()) }
    }

    /// As SIGTERM: the controller finishes its work in hand, and a second call cuts that short. A
    /// command ends at once.
    pub fn stop(&self) {
        match self.state.signals.get() {
            Some(signals) if signals.stop.is_cancelled() => signals.hurry.cancel(),
            Some(signals) => signals.stop.cancel(),
            None => self.state.end(TERMINATED, None),
        }
    }

    /// As SIGSTOP: no task runs until [`thaw`](Self::thaw), while time goes on.
    pub fn freeze(&self) {
        self.state.frozen.locked().get_or_insert_default();
    }

    /// As SIGCONT.
    pub fn thaw(&self) {
        let waiting = self.state.frozen.locked().take();
        waiting.into_iter().flatten().for_each(Waker::wake);
    }

    /// Whether it has ended.
    pub fn is_finished(&self) -> bool {
        self.state.ended.is_cancelled()
    }
}

impl Future for Process {
    type Output = Exit;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Exit> {
        ready!(self.ended.as_mut().poll(context));
        Poll::Ready(self.state.exit.locked().clone())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.state.end(KILLED, None);
    }
}

fn number(code: ExitCode) -> u8 {
    (0..u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(u8::MAX)
}

/// What the tasks of one process share.
pub(crate) struct State {
    host: Host,
    pub secrets: Mutex<Vec<Weak<str>>>,
    /// Unset until the program listens for signals.
    signals: OnceLock<Signals>,
    pub(super) log_level: OnceLock<LevelFilter>,
    /// The tasks that were woken while it was frozen.
    frozen: Mutex<Option<Vec<Waker>>>,
    exit: Mutex<Exit>,
    ended: CancellationToken,
}

impl Deref for State {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl State {
    pub fn listen_for_signals(&self) -> Signals {
        self.signals.get_or_init(Signals::default).clone()
    }

    pub fn print(&self, text: &str) -> ExitCode {
        self.exit.locked().stdout.push_str(text);
        ExitCode::SUCCESS
    }

    fn end(&self, code: u8, error: Option<String>) {
        if !self.ended.is_cancelled() {
            let mut exit = self.exit.locked();
            (exit.code, exit.error) = (code, error);
            self.ended.cancel();
        }
    }

    fn poll<F: Future>(
        self: &Arc<Self>,
        task: Pin<&mut F>,
        context: &mut Context<'_>,
    ) -> Poll<F::Output> {
        if self.ended.is_cancelled() {
            return Poll::Pending;
        }
        if let Some(waiting) = &mut *self.frozen.locked() {
            waiting.push(context.waker().clone());
            return Poll::Pending;
        }
        let poll = || CURRENT.sync_scope(self.clone(), || task.poll(context));
        catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            self.end(PANICKED, Some(format!("panicked: {text}")));
            Poll::Pending
        })
    }
}

/// The simulated process that the caller is part of.
pub(crate) fn current_process() -> Option<Arc<State>> {
    CURRENT.try_with(Arc::clone).ok()
}

/// Runs a task as part of `process`. When that ends, the task is dropped and never completes.
pub(crate) fn run_as<F: Future>(
    process: Option<Arc<State>>,
    task: F,
) -> impl Future<Output = F::Output> {
    let mut task = Box::pin(task);
    async move {
        let Some(process) = process else { return task.await };
        let running = poll_fn(|context| process.poll(task.as_mut(), context));
        if let Some(output) = process.ended.run_until_cancelled(running).await {
            return output;
        }
        drop(task);
        pending().await
    }
}
