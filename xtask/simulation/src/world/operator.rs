//! What an operator does with the provider's commands, and on the advice of its Warnings.

use std::time::Duration;

use anyhow::Result;
use ccm_core::testing::{Exit, Process};
use sandbox::Access;
use sandbox::objects::{items, text};
use serde_json::Value;
use tokio::time::Instant;

use super::World;
use super::replicas::Sender;
use crate::oracle::wanted_routes;
use crate::script::Key;
use crate::trace::Topic;

/// After this long the operator ends a command, which is safe at any point.
const PATIENCE: Duration = Duration::from_secs(180);

impl World<'_> {
    fn start_command(&self, cluster: usize, words: &[&str]) -> Process {
        let sender = Sender::command(cluster);
        self.trace.note(Topic::Change, format!("{sender}: {}", words.join(" ")));
        let words = Vec::from_iter(words.iter().map(|word| (*word).to_owned()));
        self.start(sender, Access::Valid, 0, &words).1
    }

    /// Runs a command to its end, while the controllers go on.
    pub(super) async fn command(&mut self, cluster: usize, words: &[&str]) -> Result<Exit> {
        let (process, start) = (self.start_command(cluster, words), Instant::now());
        while !process.is_finished() {
            if start.elapsed() > PATIENCE {
                process.stop();
            }
            self.pass(Duration::from_millis(500)).await?;
        }
        let exit = process.await;
        self.saw_exit(words[0], &exit);
        Ok(exit)
    }

    /// What `cleanup` lists. It is null if the command failed.
    pub(super) async fn inventory(&mut self, cluster: usize) -> Result<Value> {
        let exit = self.command(cluster, &["cleanup", "--output=json"]).await?;
        Ok(serde_json::from_str(&exit.stdout).unwrap_or_default())
    }

    /// It runs beside the next events, since it must spare what is made meanwhile.
    pub(super) fn start_cleanup(&mut self, cluster: usize) -> Result<()> {
        self.commands.push(self.start_command(cluster, &["cleanup", "--yes"]));
        Ok(())
    }

    pub(super) async fn release(&mut self, cluster: usize, name: Key) -> Result<()> {
        self.oracle.addresses.give_up(&(cluster, name.to_owned()));
        let exit = self.command(cluster, &["cleanup", "--yes", name]).await?;
        // A release that is cut off leaves the rest for the next `cleanup`.
        self.oracle.expects_orphans |= exit.code != 0;
        Ok(())
    }

    pub(super) async fn hand_over(&mut self, from: usize, name: Key) -> Result<()> {
        let to = 1 - from;
        let listed = self.inventory(to).await?;
        let Some(id) = listed["clusterID"].as_str() else { return Ok(()) };
        let address = self.oracle.addresses.give_up(&(from, name.to_owned()));
        let [source, target] = [from, to].map(|cluster| (cluster, name.to_owned()));
        let is_done = self.command(from, &["hand-over", name, id]).await?.code == 0;
        if !is_done && address.is_some() {
            self.oracle.addresses.make_ambiguous(&source);
        }
        self.oracle.addresses.receive(&target, address.filter(|_| is_done));
        Ok(())
    }

    /// Does what the manual asks for after the losses that no controller can prevent.
    pub(super) async fn follow_remedies(&mut self, cluster: usize) -> Result<()> {
        if self.oracle.expects_orphans {
            self.command(cluster, &["cleanup", "--yes"]).await?;
        }
        self.delete_unmarked_routes(cluster).await
    }

    /// A crash between the creation of a route and its tag leaves one that only an operator may delete.
    async fn delete_unmarked_routes(&mut self, cluster: usize) -> Result<()> {
        let view = self.view();
        let (wanted, mut stale) = (wanted_routes(&view), view.routes.unwrap_or_default());
        stale.retain(|route| !wanted.contains(route));
        if stale.is_empty() {
            return Ok(());
        }
        for item in items(&self.inventory(cluster).await?["items"]) {
            let is_stale =
                stale.iter().any(|(network, _)| text(&item["resource"]).contains(network));
            if is_stale && item["state"] == "unmarked" {
                self.command(cluster, &["cleanup", "--yes", text(&item["name"])]).await?;
            }
        }
        Ok(())
    }
}
