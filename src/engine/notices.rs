//! Sending and collecting notices.

use std::sync::Arc;
use std::time::Instant;

use super::Engine;
use super::peer::{Incarnation, Peer, Reach};
use crate::base::counters::Counter;
use crate::base::error::{ErrorKind, Result, error};
use crate::base::runtime::{back_off, sleep};
use crate::directory::shares::{Origin, Sender};
use crate::link::job::refusal;
use crate::link::stream::target::Inbox;
use crate::wire::Notice;
use crate::wire::rpc::{Kind, Notify};
use crate::wire::stream::Verdict;

/// A notice that follows a batch.
pub struct Announcement {
    pub peer: Arc<Peer>,
    /// The peer's, when the data was submitted. A later start of it never got that data.
    pub incarnation: Incarnation,
    pub notice: Notice,
}

pub(super) fn check_size(notice: &Notice) -> Result<()> {
    check_notice_size(notice.bytes())
}

pub fn check_notice_size(bytes: usize) -> Result<()> {
    match bytes {
        ..=Notice::MAX_BYTES => Ok(()),
        bytes => Err(error!(
            Limit,
            "the notice has {bytes} bytes; name and text together may have {}",
            Notice::MAX_BYTES
        )),
    }
}

impl Engine {
    /// Returns once the notice is in the peer's inbox.
    pub fn notify(self: &Arc<Self>, segment: i32, notice: Notice) -> Result<()> {
        self.notify_peer(self.segment(segment)?, notice)
    }

    /// As `notify`, and connects on demand.
    pub fn notify_by_name(self: &Arc<Self>, peer: &str, notice: Notice) -> Result<()> {
        self.notify_peer(self.peer_named(peer)?, notice)
    }

    fn notify_peer(self: &Arc<Self>, peer: Arc<Peer>, notice: Notice) -> Result<()> {
        let engine = self.clone();
        check_size(&notice)?;
        self.runtime.block_on(async move { engine.send_notice(&peer, notice, None).await })
    }

    pub fn take_notices(&self) -> Vec<Notice> {
        self.inbox.take_all()
    }

    pub(super) async fn send_notice(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        notice: Notice,
        incarnation: Option<Incarnation>,
    ) -> Result<()> {
        let delivered = self.directory.in_time(self.deliver(peer, notice, incarnation)).await;
        self.counters.add(Counter::NoticesSent, delivered.is_ok().into());
        delivered.map_err(|why| why.context(format_args!("notice to {}", peer.name)))
    }

    async fn deliver(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        notice: Notice,
        incarnation: Option<Incarnation>,
    ) -> Result<()> {
        let mut taken = false;
        for misses in 1.. {
            let reach = peer.reach(self).get().await?;
            if incarnation.as_ref().is_some_and(|incarnation| incarnation.differs_from(&peer.incarnation())) {
                return Err(error!(
                    PeerLost,
                    "the peer has restarted or fenced this engine off since the data; send both again"
                ));
            }
            match reach {
                Reach::Own => {
                    let sender = Sender { origin: Origin::ThisHost, identity: Some(self.own.identity) };
                    self.inbox.deliver(sender, notice, &mut |was_taken| taken = was_taken);
                }
                Reach::Stock(address) => {
                    let [name, notify_msg] =
                        [&notice.name, &notice.text].map(|text| String::from_utf8_lossy(text).into_owned());
                    match self
                        .directory
                        .call::<Notify>(address, Kind::Notify, &Notify { name, notify_msg })
                        .await
                    {
                        Ok(reply) => taken = !reply.notify_msg.is_empty(),
                        Err(why) => {
                            peer.suspect(&why);
                            // Nothing was sent, and the peer may have moved.
                            if why.kind() != ErrorKind::Unreachable || misses > 1 {
                                return Err(why);
                            }
                            sleep(back_off(misses)).await;
                            continue;
                        }
                    }
                }
                Reach::Stream => {
                    let initiator = self.links.initiators.of(peer.key);
                    if let Some(delivery) =
                        initiator.with(|initiator| initiator.notify(Instant::now(), peer.key, &notice))?
                    {
                        return delivery.get().await;
                    }
                    // The connection has just closed, and its session has yet to hear of it.
                    sleep(back_off(misses)).await;
                    continue;
                }
            }
            break;
        }
        if taken { Ok(()) } else { Err(refusal(Verdict::InboxFull)) }
    }
}
