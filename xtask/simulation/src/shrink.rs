//! The fewest events that still fail, by delta debugging.

use anyhow::Result;

/// Drops ever shorter stretches of `kept` while `fails` holds. In the result, no one event can go.
pub fn shrink(
    mut kept: Vec<usize>,
    mut fails: impl FnMut(&[usize]) -> Result<bool>,
) -> Result<Vec<usize>> {
    let mut length = kept.len().div_ceil(2);
    while length > 0 {
        let before = kept.len();
        // From the end, since a run that is cut short is the cheapest to try.
        let mut end = kept.len();
        while end > 0 {
            let start = end.saturating_sub(length);
            let fewer = [&kept[..start], &kept[end..]].concat();
            if fails(&fewer)? {
                kept = fewer;
            }
            end = start;
        }
        if length > 1 || kept.len() == before {
            length /= 2;
        }
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_just_the_events_that_the_failure_needs() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let all = Vec::from_iter(0..random.usize(..80));
            let needed = Vec::from_iter(all.iter().copied().filter(|_| random.u8(..10) == 0));
            let fails = |kept: &[usize]| Ok(needed.iter().all(|event| kept.contains(event)));
            assert_eq!(shrink(all, fails).unwrap(), needed);
        }
    }

    #[test]
    fn goes_on_when_dropping_one_event_frees_another() {
        // Event 1 harms only beside event 0, and event 2 makes up for it.
        let fails =
            |kept: &[usize]| Ok(kept.contains(&3) && (kept.contains(&2) || !kept.contains(&0)));
        assert_eq!(shrink(vec![0, 1, 2, 3], fails).unwrap(), [3]);
    }
}
