use std::collections::HashSet;

use proptest::prelude::*;
use tokio::time::{advance, sleep};

use super::*;
use crate::backoff::Backoff;

const SECOND: Duration = Duration::from_secs(1);

fn schedule(workers: usize) -> Schedule {
    Schedule::new(Limits::new(workers, 300 * SECOND))
}

fn add(schedule: &mut Schedule, key: &str, priority: Priority) {
    schedule.add(key.into(), priority, Instant::now(), true);
}

fn take_all(schedule: &mut Schedule) -> String {
    std::iter::from_fn(|| schedule.take(Instant::now()))
        .map(|request| request.key.to_string())
        .collect()
}

/// Ends a reconcile of the one key this way, and returns the pause before the next with its request.
async fn pause_after(
    schedule: &mut Schedule,
    result: Result<Requeue>,
) -> (Duration, ReconcileRequest) {
    schedule.finish(&"a".into(), &result, Instant::now());
    let pause = schedule.next_timer().unwrap() - Instant::now();
    advance(pause).await;
    (pause, schedule.take(Instant::now()).unwrap())
}

fn working_on_one_key() -> Schedule {
    let mut schedule = schedule(1);
    add(&mut schedule, "a", Priority::Urgent);
    take_all(&mut schedule);
    schedule
}

#[tokio::test(start_paused = true)]
async fn urgent_keys_go_first_and_always_find_a_worker() {
    let mut schedule = schedule(4);
    for key in ["a", "b", "c", "d", "e"] {
        add(&mut schedule, key, Priority::Routine);
    }
    add(&mut schedule, "d", Priority::Bulk);
    assert_eq!(take_all(&mut schedule), "dab");
    add(&mut schedule, "e", Priority::Urgent);
    add(&mut schedule, "f", Priority::Urgent);
    assert_eq!(take_all(&mut schedule), "e");
}

#[tokio::test(start_paused = true)]
async fn routine_work_keeps_to_its_own_share() {
    let mut schedule = Schedule::new(Limits { routine_workers: 1, ..Limits::new(4, SECOND) });
    ["a", "b"].into_iter().for_each(|key| add(&mut schedule, key, Priority::Routine));
    assert_eq!(take_all(&mut schedule), "a");
    ["c", "d", "e"].into_iter().for_each(|key| add(&mut schedule, key, Priority::Bulk));
    assert_eq!(take_all(&mut schedule), "cd");
}

#[tokio::test(start_paused = true)]
async fn failures_back_off_with_jitter_and_survive_a_wait_but_not_a_success() {
    let mut schedule = working_on_one_key();
    for failures in 1..=12 {
        let (pause, request) = pause_after(&mut schedule, Err(Error::transient(""))).await;
        let middle = (SECOND / 8 * 2u32.pow(failures)).min(60 * SECOND);
        assert!(
            (middle * 3 / 4..=middle * 5 / 4).contains(&pause) && request.failures == failures,
            "{failures}: {pause:?}"
        );
    }
    assert_eq!(pause_after(&mut schedule, Ok(Requeue::resume(SECOND))).await.1.failures, 12);
    let (pause, request) = pause_after(&mut schedule, Ok(Requeue::after(40 * SECOND))).await;
    assert!((30 * SECOND..=50 * SECOND).contains(&pause) && request.failures == 0, "{pause:?}");
    let asked = Error::transient("").with_retry_after(42 * SECOND);
    assert_eq!(pause_after(&mut schedule, Err(asked)).await.0, 42 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_priority_and_never_takes_the_last_worker_for_long() {
    let retried_before_new = async |priority, failures| {
        let mut schedule = schedule(1);
        add(&mut schedule, "a", priority);
        for _ in 0..failures {
            take_all(&mut schedule);
            schedule.finish(&"a".into(), &Err(Error::transient("")), Instant::now());
            advance(100 * SECOND).await;
        }
        add(&mut schedule, "x", Priority::Urgent);
        assert_eq!(take_all(&mut schedule), "x");
        add(&mut schedule, "b", Priority::Urgent);
        schedule.finish(&"x".into(), &Ok(Requeue::NEVER), Instant::now());
        take_all(&mut schedule) == "a"
    };
    assert!(retried_before_new(Priority::Urgent, 3).await);
    assert!(!retried_before_new(Priority::Urgent, 4).await);
    assert!(!retried_before_new(Priority::Bulk, 1).await);
    assert!(!retried_before_new(Priority::Routine, 1).await);
}

#[tokio::test(start_paused = true)]
async fn the_end_of_an_outage_ends_the_backoff() {
    let mut schedule = working_on_one_key();
    schedule.finish(&"a".into(), &Err(Error::invalid("")), Instant::now());
    assert!(schedule.take(Instant::now()).is_none());
    schedule.retry_now(Instant::now());
    assert_eq!(schedule.take(Instant::now()).unwrap().failures, 0);
}

#[tokio::test(start_paused = true)]
async fn polls_thin_out() {
    let (mut schedule, mut pauses) = (working_on_one_key(), Vec::new());
    for _ in 0..5 {
        let poll = Ok(Requeue::poll(Backoff { first: SECOND, longest: 5 * SECOND }));
        pauses.push(pause_after(&mut schedule, poll).await.0.as_secs());
    }
    assert_eq!(pauses, [1, 2, 4, 5, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_skipped_hint_leaves_the_backoff_standing() {
    let mut schedule = working_on_one_key();
    schedule.finish(&"a".into(), &Err(Error::invalid("")), Instant::now());
    let timer = schedule.next_timer();
    schedule.add("a".into(), Priority::Urgent, Instant::now(), false);
    assert!(!schedule.take(Instant::now()).unwrap().is_forced);
    let (_, request) = pause_after(&mut schedule, Ok(Requeue::AS_BEFORE)).await;
    assert_eq!((Some(Instant::now()), request.failures, request.is_forced), (timer, 1, true));
}

#[tokio::test(start_paused = true)]
async fn a_hung_reconcile_is_cut_off_and_a_stop_waits_for_the_one_in_hand() {
    let (metrics, stop) = (Metrics::default(), CancellationToken::new());
    let queue = Queue::new(&metrics, Names { queue: "q", controller: "c" }, Limits::new(1, SECOND));
    queue.add("a", Priority::Urgent);
    let work = |request: ReconcileRequest| {
        let (stop, queue) = (stop.clone(), queue.clone());
        async move {
            if request.failures == 0 {
                sleep(Duration::MAX).await;
            }
            stop.cancel();
            queue.add("never taken", Priority::Urgent);
            sleep(SECOND).await;
            Ok(Requeue::NEVER)
        }
    };
    queue.run(&stop, work).await;
    let text = metrics.render();
    assert!(
        text.contains("result=\"transient\"} 1\n") && text.contains("result=\"ok\"} 1\n"),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn stuck_work_is_unhealthy() {
    let queue = Queue::new(
        &Metrics::default(),
        Names { queue: "q", controller: "c" },
        Limits::new(1, SECOND),
    );
    queue.add("a", Priority::Urgent);
    queue.take();
    advance(STUCK_AFTER).await;
    assert_eq!(queue.health(), Ok(()));
    advance(SECOND).await;
    assert_eq!(queue.health(), Err("work has been stuck for 241 s".into()));
}

proptest! {
    #![proptest_config(sandbox::seeded())]

    #[test]
    fn no_key_is_lost_or_worked_on_twice_at_once(moves in prop::collection::vec((0..4u8, "[a-e]", 0..3usize), 0..80)) {
        let (mut schedule, mut now) = (schedule(3), Instant::now());
        let (mut owed, mut active) = (HashSet::new(), Vec::<Arc<str>>::new());
        let draining = std::iter::repeat_n([(1, String::new(), 0), (2, String::new(), 0)], 20).flatten();
        for (action, key, choice) in moves.into_iter().chain(draining) {
            now += 100 * SECOND;
            match action {
                0 => {
                    let priority = [Priority::Urgent, Priority::Bulk, Priority::Routine][choice];
                    schedule.add(key.as_str().into(), priority, now, choice == 0);
                    owed.insert(key);
                }
                1 => if let Some(ReconcileRequest { key, .. }) = schedule.take(now) {
                    prop_assert!(!active.contains(&key) && active.len() < 3);
                    owed.remove(&*key);
                    active.push(key);
                },
                _ => if let Some(key) = active.pop() {
                    let next = [Ok(Requeue::NEVER), Ok(Requeue::AS_BEFORE), Err(Error::transient(""))][choice].clone();
                    owed.extend((choice == 2).then(|| key.to_string()));
                    schedule.finish(&key, &next, now);
                },
            }
        }
        prop_assert!(owed.is_empty() && schedule.is_empty(), "{owed:?}");
    }
}
