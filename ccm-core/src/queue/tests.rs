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
        .map(|ticket| ticket.key.to_string())
        .collect()
}

/// Ends a turn of the one key this way, and returns the pause before the next with its ticket.
async fn pause_after(schedule: &mut Schedule, next: Next) -> (Duration, Ticket) {
    schedule.finish(&"a".into(), &next, Instant::now());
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

/// F16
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
        let (pause, ticket) = pause_after(&mut schedule, Next::Retry(Error::transient(""))).await;
        let middle = (SECOND / 8 * 2u32.pow(failures)).min(60 * SECOND);
        assert!(
            (middle * 3 / 4..=middle * 5 / 4).contains(&pause) && ticket.failures == failures,
            "{failures}: {pause:?}"
        );
    }
    assert_eq!(pause_after(&mut schedule, Next::Resume(SECOND)).await.1.failures, 12);
    let (pause, ticket) =
        pause_after(&mut schedule, Next::After(42 * SECOND, Priority::Routine)).await;
    assert_eq!((pause, ticket.failures), (42 * SECOND, 0));
    let asked = Error::transient("").with_retry_after(42 * SECOND);
    assert_eq!(pause_after(&mut schedule, Next::Retry(asked)).await.0, 42 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn polls_thin_out() {
    let (mut schedule, mut pauses) = (working_on_one_key(), Vec::new());
    for _ in 0..5 {
        let poll = Next::Poll(Backoff { first: SECOND, longest: 5 * SECOND }, Priority::Urgent);
        pauses.push(pause_after(&mut schedule, poll).await.0.as_secs());
    }
    assert_eq!(pauses, [1, 2, 4, 5, 5]);
}

#[tokio::test(start_paused = true)]
async fn a_skipped_hint_leaves_the_backoff_standing() {
    let mut schedule = working_on_one_key();
    schedule.finish(&"a".into(), &Next::Retry(Error::invalid("")), Instant::now());
    let timer = schedule.next_timer();
    schedule.add("a".into(), Priority::Urgent, Instant::now(), false);
    assert!(!schedule.take(Instant::now()).unwrap().is_forced);
    let (_, ticket) = pause_after(&mut schedule, Next::Unchanged).await;
    assert_eq!((Some(Instant::now()), ticket.failures, ticket.is_forced), (timer, 1, true));
}

/// F9
#[tokio::test(start_paused = true)]
async fn a_hung_turn_is_cut_off_and_a_stop_waits_for_the_one_in_hand() {
    let (metrics, stop) = (Metrics::default(), CancellationToken::new());
    let queue =
        Queue::unobserved(&metrics, Names { queue: "q", controller: "c" }, Limits::new(1, SECOND));
    queue.add("a", Priority::Urgent);
    let work = |ticket: Ticket| {
        let (stop, queue) = (stop.clone(), queue.clone());
        async move {
            if ticket.failures == 0 {
                sleep(Duration::MAX).await;
            }
            stop.cancel();
            queue.add("never taken", Priority::Urgent);
            sleep(SECOND).await;
            Next::Rest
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
    let queue = Queue::unobserved(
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
                1 => if let Some(Ticket { key, .. }) = schedule.take(now) {
                    prop_assert!(!active.contains(&key) && active.len() < 3);
                    owed.remove(&*key);
                    active.push(key);
                },
                _ => if let Some(key) = active.pop() {
                    let next = [Next::Rest, Next::Unchanged, Next::Retry(Error::transient(""))][choice].clone();
                    owed.extend((choice == 2).then(|| key.to_string()));
                    schedule.finish(&key, &next, now);
                },
            }
        }
        prop_assert!(owed.is_empty() && schedule.is_empty(), "{owed:?}");
    }
}
