use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::time::sleep;

use super::*;
use crate::{Effect, Error, Step};

const SECOND: Duration = Duration::from_secs(1);

/// The writes that were made, each with the second at which it began.
#[derive(Clone)]
struct Log(Arc<Mutex<Vec<(&'static str, u64)>>>, Instant);

impl Log {
    fn new() -> Self {
        Self(Arc::default(), Instant::now())
    }

    /// A write that takes a second, and then ends as `end` says.
    fn write(&self, name: &'static str, end: fn(&mut Run) -> Result<()>) -> Write<Action> {
        let log = self.clone();
        let action: Action = Box::new(move |run| {
            Box::pin(async move {
                log.0.locked().push((name, log.1.elapsed().as_secs()));
                sleep(SECOND).await;
                end(run)
            })
        });
        Write::new(Effect::Other, Step::update("it", name), action)
    }

    fn ok(&self, name: &'static str) -> Write<Action> {
        self.write(name, |_| Ok(()))
    }

    fn made(&self) -> Vec<(&'static str, u64)> {
        self.0.locked().clone()
    }
}

fn plan() -> Plan<Action> {
    Plan::new(Outcome::Removed)
}

#[tokio::test(start_paused = true)]
async fn a_failure_ends_its_sequence_and_the_later_phases_but_no_other_sequence() {
    let log = Log::new();
    let failing = vec![log.write("a1", |_| Err(Error::denied("no"))), log.ok("a2")];
    let plan = plan().then_each([failing, vec![log.ok("b1"), log.ok("b2")]]).then([log.ok("c")]);
    assert_eq!(Executor::default().execute(plan).await, Err(Error::denied("cannot a1: no")));
    assert_eq!(log.made(), [("a1", 0), ("b1", 0), ("b2", 1)]);
}

#[tokio::test(start_paused = true)]
async fn writes_with_one_lock_go_one_at_a_time_across_plans_and_a_sequence_is_not_split() {
    let (log, freed) = (Log::new(), Arc::new(AtomicUsize::new(0)));
    let count = freed.clone();
    let free_worker = Arc::new(move || _ = count.fetch_add(1, Ordering::Relaxed));
    let executor = Executor { free_worker, ..Executor::default() };
    let on = |lock: &str, name| log.ok(name).locking(lock);
    let first = plan().then_each([vec![on("x", "a1"), on("x", "a2")], vec![on("y", "b")]]);
    let (first, second) = tokio::join!(biased; executor.execute(first), executor.execute(plan().then([on("x", "c")])));
    assert!(first.unwrap().is_complete && second.unwrap().is_complete);
    assert_eq!(log.made(), [("a1", 0), ("b", 0), ("a2", 1), ("c", 2)]);
    assert_eq!(freed.load(Ordering::Relaxed), 1);
}

#[tokio::test(start_paused = true)]
async fn a_started_write_is_finished_and_nothing_follows_once_the_goal_has_changed() {
    let (log, changed) = (Log::new(), Arc::new(AtomicBool::new(false)));
    let flag = changed.clone();
    let is_outdated = Arc::new(move || flag.load(Ordering::Relaxed));
    let executor = Executor { is_outdated, ..Executor::default() };
    let mut queued = ["a", "b", "c"].map(|name| vec![log.ok(name).locking("x")]);
    queued[0].extend([log.ok("tag a").finishing(), log.ok("use a")]);
    let edit = async {
        sleep(SECOND / 2).await;
        changed.store(true, Ordering::Relaxed);
    };
    let (executed, ()) = tokio::join!(executor.execute(plan().then_each(queued)), edit);
    let Executed { outcome, is_complete } = executed.unwrap();
    assert!(outcome.is_pending() && !is_complete);
    assert_eq!((log.made(), log.1.elapsed()), (vec![("a", 0), ("tag a", 1)], 2 * SECOND));
}

#[tokio::test(start_paused = true)]
async fn a_write_passes_on_an_id_and_may_postpone_the_rest() {
    let log = Log::new();
    let create = log.write("create", |run| {
        run.set_id("rule", "7");
        Ok(())
    });
    let update = log.write("update", |run| {
        run.postpone(SECOND, format!("rule {} is busy", run.id("rule")?));
        Ok(())
    });
    let executed = Executor::default().execute(plan().then([create, update, log.ok("last")])).await;
    let outcome = Outcome::pending(SECOND, "rule 7 is busy");
    assert_eq!(executed, Ok(Executed { outcome, is_complete: false }));
    assert_eq!(log.made(), [("create", 0), ("update", 1)]);
}

#[tokio::test(start_paused = true)]
async fn a_job_is_polled_less_and_less_often_and_survives_two_failed_polls() {
    let (start, polls) = (Instant::now(), Mutex::new(Vec::new()));
    let poll = || async {
        let mut polls = polls.locked();
        polls.push(start.elapsed().as_millis());
        match polls.len() {
            2 | 3 => Err(Error::transient("503")),
            _ => Ok((start.elapsed().as_secs() >= 120).then_some("done")),
        }
    };
    assert_eq!(await_job(poll).await, Ok("done"));
    assert_eq!(polls.locked()[..4], [120, 240, 360, 480]);
    assert!(polls.locked().len() < 28 && start.elapsed().as_secs() <= 135);
    let down = await_job(|| async { Err::<Option<()>, _>(Error::transient("503")) }).await;
    assert_eq!(down, Err(Error::transient("503")));
    let endless = await_job(|| async { Ok(None::<()>) }).await.unwrap_err();
    assert!(endless.to_string().contains("has not finished"), "{endless}");
}
