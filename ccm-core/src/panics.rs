//! Where a panic stops.
//!
//! A library may panic on what a file or a server gave it. That must fail one call, or a typo in a
//! mounted Secret would end every replica. A panic in our own tasks is a bug, and ends the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

use futures::FutureExt;
use tokio::task::JoinSet;

use crate::host::in_this_process;
use crate::{Error, Result};

pub(crate) const PANICKED: &str = "reading it caused a panic, which is a bug worth reporting";

/// Reads outside input. `read` must leave nothing shared half changed.
pub(crate) fn contain<T>(read: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(Error::invalid(PANICKED)))
}

/// As [`contain`], for input that may be better next time.
pub(crate) async fn contain_async<T>(read: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(read).catch_unwind().await.unwrap_or_else(|_| Err(Error::transient(PANICKED)))
}

/// Starts a task that runs until the result is dropped. If it panics, the process ends.
#[must_use]
pub fn spawn_vital(task: impl Future<Output = ()> + Send + 'static) -> JoinSet<()> {
    let task = in_this_process(task);
    JoinSet::from_iter([async {
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            std::process::exit(1);
        }
    }])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_contained_panic_is_an_error() {
        assert_eq!(contain::<()>(|| panic!("input")), Err(Error::invalid(PANICKED)));
        let later = contain_async::<()>(async { panic!("input") }).await;
        assert_eq!(later, Err(Error::transient(PANICKED)));
    }

    #[tokio::test]
    async fn a_panic_in_a_vital_task_ends_the_process() {
        const IS_CHILD: &str = "CCM_TEST_PANICKING_CHILD";
        if std::env::var_os(IS_CHILD).is_some() {
            return drop(spawn_vital(async { panic!("bug") }).join_all().await);
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_in_a_vital_task_ends_the_process").env(IS_CHILD, "1");
        assert_eq!(child.output().unwrap().status.code(), Some(1));
    }
}
