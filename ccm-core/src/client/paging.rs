//! Listings that come in pages, within limits that an endless one cannot pass.

use super::budget::{Cost, measure};
use crate::error::{Error, Result};

pub(crate) const MAX_PAGES: usize = 1000;
/// Ten times the Services that Kubernetes itself is tested with.
pub(crate) const MAX_ITEMS: usize = 100_000;
/// A listing may be three times as large as one response.
const MAX_MIB: usize = 96;
const MAX_JSON_VALUES: usize = 6_000_000;

/// Collects a listing of up to 1,000 pages and 100,000 items. `fetch` reads the page at a position,
/// and returns its items and the position of the next page, if there is one.
///
/// To bound the listing's memory, the responses that its items come from may together have 96 MiB
/// and 6,000,000 JSON values. A page of which `fetch` returns no item does not count.
pub async fn paginate<T, P, F>(first: P, mut fetch: impl FnMut(P) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<(Vec<T>, Option<P>)>>,
{
    let (mut items, mut position, mut cost) = (Vec::new(), first, Cost::default());
    for _ in 0..MAX_PAGES {
        // Unboxed, the page's future would be stored three times over in every caller's.
        let (fetched, with_page) = measure(cost, Box::pin(fetch(position))).await;
        let (page, next) = fetched?;
        if !page.is_empty() {
            cost = with_page;
        }
        if items.len() + page.len() > MAX_ITEMS {
            return Err(over_limit(MAX_ITEMS, "items"));
        } else if cost.bytes > MAX_MIB << 20 {
            return Err(over_limit(MAX_MIB, "MiB"));
        } else if cost.values > MAX_JSON_VALUES {
            return Err(over_limit(MAX_JSON_VALUES, "JSON values"));
        }
        items.extend(page);
        match next {
            Some(next) => position = next,
            None => return Ok(items),
        }
    }
    Err(over_limit(MAX_PAGES, "pages"))
}

pub(crate) fn over_limit(limit: usize, unit: &str) -> Error {
    Error::transient(format!("the listing is over the limit of {limit} {unit}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::budget::ByteBudget;

    async fn list(pages: usize, size: usize) -> Result<usize> {
        let fetch = |page| async move { Ok((vec![(); size], (page < pages).then_some(page + 1))) };
        paginate(1, fetch).await.map(|items| items.len())
    }

    #[tokio::test]
    async fn only_the_pages_that_are_kept_count_towards_the_memory_of_a_listing() {
        let list = async |body: &str, pages: usize, kept: usize| {
            let fetch = |page| async move {
                ByteBudget::default().reserve(usize::MAX).grow(body.as_bytes())?;
                Ok((vec![(); kept], (page < pages).then_some(page + 1)))
            };
            paginate(1, fetch).await.map(drop)
        };
        let (long, swelling) = (" ".repeat(1 << 20), "{},".repeat(100_000));
        assert_eq!(list(&long, 97, 1).await, Err(over_limit(MAX_MIB, "MiB")));
        assert_eq!(list(&swelling, 6, 1).await, Ok(()));
        assert_eq!(list(&swelling, 7, 1).await, Err(over_limit(MAX_JSON_VALUES, "JSON values")));
        assert_eq!(list(&swelling, 7, 0).await, Ok(()));
    }

    #[tokio::test]
    async fn a_listing_follows_its_pages_up_to_the_limits() {
        assert_eq!(list(MAX_PAGES, 100).await, Ok(MAX_ITEMS));
        assert_eq!(list(MAX_PAGES + 1, 0).await, Err(over_limit(MAX_PAGES, "pages")));
        assert_eq!(list(2, MAX_ITEMS).await, Err(over_limit(MAX_ITEMS, "items")));
    }
}
