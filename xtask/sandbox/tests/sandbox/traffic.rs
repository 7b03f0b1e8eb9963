use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::Result;
use axum::routing::get;
use sandbox::{Fault, Moment, Operation, Server, Traffic, http_client, until};

const LISTING: &str = r#"{"page":{"count":1,"things":[{"id":7}]}}"#;

/// A cloud that lists one thing, and counts the writes that reach it.
struct Cloud {
    traffic: Traffic,
    server: Server,
    stored: Arc<AtomicUsize>,
}

impl Cloud {
    async fn start() -> Result<Self> {
        let (traffic, stored) = (Traffic::default(), Arc::new(AtomicUsize::new(0)));
        let counter = stored.clone();
        let store = async move || (counter.fetch_add(1, SeqCst) + 1).to_string().repeat(2);
        let routes = axum::Router::new().route("/", get(async || LISTING).post(store));
        let server = traffic.serve(routes, |request, _| match request.method.as_str() {
            "GET" => Operation::list("list"),
            _ => Operation::write("create"),
        });
        Ok(Self { server: server.await?, traffic, stored })
    }

    async fn call(&self, method: &str) -> Result<(u16, String)> {
        let answer = http_client()?.request(method.parse()?, self.server.url()).send().await?;
        Ok((answer.status().as_u16(), answer.text().await?))
    }
}

#[tokio::test]
async fn each_fault_spoils_one_answer_and_reaches_the_cloud_or_not() -> Result<()> {
    for (fault, answer, stored) in [
        (Fault::Status(503), Some((503, "injected fault")), 0),
        (Fault::Throttle(1), Some((429, "slow down")), 0),
        (
            Fault::Html(200),
            Some((200, "<html><body><h1>Down for maintenance</h1></body></html>")),
            0,
        ),
        (Fault::Disconnect, None, 0),
        (Fault::LostAnswer, None, 1),
        (Fault::CutOff, Some((200, "1")), 1),
        (Fault::Delay(Duration::from_millis(1)), Some((200, "11")), 1),
    ] {
        let cloud = Cloud::start().await?;
        cloud.traffic.fail("create", 1, fault);
        assert_eq!(cloud.call("GET").await?, (200, LISTING.to_owned()));
        assert_eq!(
            cloud.call("POST").await.ok(),
            answer.map(|(status, body)| (status, body.to_owned())),
            "{fault:?}"
        );
        assert_eq!(cloud.stored.load(SeqCst), stored, "{fault:?}");
        assert_eq!(cloud.call("POST").await?.0, 200);
        let faults: Vec<_> = cloud.traffic.calls().iter().map(|call| call.fault).collect();
        assert_eq!(faults, [None, Some(fault), None]);
        assert_eq!(cloud.traffic.writes(), ["create", "create"]);
    }
    Ok(())
}

#[tokio::test]
async fn an_empty_listing_waits_for_a_listing() -> Result<()> {
    let cloud = Cloud::start().await?;
    cloud.traffic.fail("*", 1, Fault::EmptyListing);
    assert_eq!(cloud.call("POST").await?.1, "11");
    assert_eq!(cloud.call("GET").await?.1, r#"{"page":{"things":[]}}"#);
    Ok(())
}

#[tokio::test]
async fn a_hung_call_holds_up_no_other() -> Result<()> {
    let cloud = Cloud::start().await?;
    cloud.traffic.fail("create", 1, Fault::Hang);
    let other = async {
        until("the first call arrives", || async { Ok(cloud.traffic.total() == 1) }).await?;
        cloud.call("POST").await
    };
    tokio::select! {
        hung = cloud.call("POST") => panic!("the hung call ended with {hung:?}"),
        other = other => assert_eq!(other?.1, "11"),
    }
    Ok(())
}

#[tokio::test]
async fn the_write_hook_runs_on_either_side_of_the_effect() -> Result<()> {
    for (moment, stored) in [(Moment::Before, 0), (Moment::After, 1)] {
        let cloud = Cloud::start().await?;
        cloud.traffic.around_writes(move |now, _| (now == moment).then_some(Fault::Disconnect));
        assert!(cloud.call("GET").await.is_ok() && cloud.call("POST").await.is_err());
        assert_eq!(cloud.stored.load(SeqCst), stored);
        cloud.traffic.heal();
        assert!(cloud.call("POST").await.is_ok());
    }
    Ok(())
}
