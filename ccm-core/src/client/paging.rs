//! Listings that come in pages, within limits that an endless one cannot pass.

use crate::error::{Error, Result};

pub(crate) const MAX_PAGES: usize = 1000;
/// Ten times the Services that Kubernetes itself is tested with.
pub(crate) const MAX_ITEMS: usize = 100_000;

/// Collects a listing of up to 1,000 pages and 100,000 items. `fetch` reads the page at a position,
/// and returns its items and the position of the next page, if there is one.
pub async fn paginate<T, P, F>(first: P, mut fetch: impl FnMut(P) -> F) -> Result<Vec<T>>
where
    F: Future<Output = Result<(Vec<T>, Option<P>)>>,
{
    let (mut items, mut position) = (Vec::new(), first);
    for _ in 0..MAX_PAGES {
        let (page, next) = fetch(position).await?;
        if items.len() + page.len() > MAX_ITEMS {
            return Err(over_limit(MAX_ITEMS, "items"));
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

    async fn list(pages: usize, size: usize) -> Result<usize> {
        let fetch = |page| async move { Ok((vec![(); size], (page < pages).then_some(page + 1))) };
        paginate(1, fetch).await.map(|items| items.len())
    }

    #[tokio::test]
    async fn a_listing_follows_its_pages_up_to_the_limits() {
        assert_eq!(list(MAX_PAGES, 100).await, Ok(MAX_ITEMS));
        assert_eq!(list(MAX_PAGES + 1, 0).await, Err(over_limit(MAX_PAGES, "pages")));
        assert_eq!(list(2, MAX_ITEMS).await, Err(over_limit(MAX_ITEMS, "items")));
    }
}
