//! Taking NICs into use while the engine runs: those that come late, come back, or get another address.
//!
//! Each wanted NIC has a control task, which sleeps until its rail raises a doubt, and then looks at the NIC until it
//! works. The looking is done on another thread, because a device can hang.

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::peers::Peers;
use super::publication::Publication;
use super::registrar::Registrar;
use super::subnets;
use crate::base::error::{Error, Result, error};
use crate::base::runtime::{sleep, within};
use crate::base::sync::lock;
use crate::directory::blocking::Blocking;
use crate::link::rdma::Rdma;
use crate::link::rdma::absent::Absent;
use crate::link::rdma::discover::open_if_up;
use crate::link::rdma::nic::{Nic, NicInfo, Review};
use crate::link::rdma::places::{Doubt, Place};
use crate::link::rdma::rail::NicQueue;
use crate::peer::Router;

/// Between two looks at a NIC that is out. With a peer's pause between probes, it stays under 2 s.
pub const LOOK_PAUSE: Duration = Duration::from_millis(250);
/// A port's addresses come and go one by one.
const SETTLING_TIME: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub struct NicWatch {
    pub context: Arc<Context>,
    pub registrar: Arc<Registrar>,
    pub peers: Arc<Peers>,
    pub publication: Arc<Publication>,
}

impl NicWatch {
    /// Comes once, after the RDMA link has been added.
    pub fn start(&self) {
        for (name, doubt) in &self.rdma().places.doubts {
            self.context.runtime.spawn(self.clone().watch(name.clone(), doubt.clone()));
        }
    }

    fn rdma(&self) -> &Rdma {
        self.context.links.rdma.get().expect("a transport is never uninstalled")
    }

    async fn watch(self, name: String, doubt: Arc<Doubt>) {
        let (threads, mut is_out) = (Blocking::default(), self.rdma().places.named(&name).is_none());
        let mut last_failure = None;
        if !self.rdma().has_nic() {
            // The link was added because a port has just come up.
            doubt.raise();
        }
        loop {
            match is_out {
                true => _ = within(LOOK_PAUSE, doubt.raised()).await,
                false => doubt.raised().await,
            }
            sleep(SETTLING_TIME).await;
            doubt.clear();
            let (this, its_name) = (self.clone(), name.clone());
            let failure = async { threads.run(move || this.look_at(&its_name))?.get().await }.await.err();
            if let Some(why) = failure.as_ref().filter(|_| failure != last_failure) {
                log::info!("waiting for {name}: {why}");
            }
            (is_out, last_failure) = (failure.is_some(), failure);
        }
    }

    /// Fails while the NIC is out.
    fn look_at(&self, name: &str) -> Result<()> {
        let open = || open_if_up(name, &self.context.settings.rdma.nic);
        let Some(place) = self.rdma().places.named(name) else { return self.add(open()?) };
        let Ok(nic) = place.lookup.nic() else {
            // A block that was in use may have come back.
            self.context.staging.forget_keys(place.index);
            return self.take_back(place, open()?);
        };
        let review = place.rail.with(|rail| rail.nic_failure())?.map_or_else(|| nic.review(), Review::Gone);
        drop(nic);
        match review {
            Review::Same => Ok(()),
            Review::Down(why) => Err(why),
            Review::Moved(nic) => {
                self.list(place, nic.info(), "has a new address");
                place.lookup.set_nic(Some(nic.clone()));
                place.rail.with(|rail| rail.take_address(nic))
            }
            Review::Gone(why) => self.let_go(place, &why).and(Err(why)),
        }
    }

    /// Some drivers cannot remove a device, and so cannot bring it back, until all that was made on it has gone.
    fn let_go(&self, place: &Place, why: &Error) -> Result<()> {
        let (absent, began) = (Arc::new(Absent(lock(&place.info).clone())), Instant::now());
        while place.rail.with(|rail| rail.give_up_nic(why, absent.clone()))?.is_none() {
            if began.elapsed() > LOOK_PAUSE {
                return Err(error!(Device, "its queue pairs cannot be closed; see the kernel log"));
            }
            std::thread::sleep(SETTLING_TIME);
        }
        place.lookup.set_nic(None);
        self.registrar.set_nic(place.index, None);
        self.context.staging.forget_keys(place.index);
        log::warn!("{why}; Weir will use {} again when it is back", place.name);
        Ok(())
    }

    /// The keys come first, so that no queue pair of the new device meets those of the old.
    fn take_back(&self, place: &Place, nic: Arc<dyn Nic>) -> Result<()> {
        let queue = NicQueue::open(nic.clone(), &self.context.settings)?;
        place.rail.with(|rail| rail.check_fit(&queue))??;
        self.registrar.set_nic(place.index, Some(nic.clone()));
        self.list(place, nic.info(), "is back");
        place.lookup.set_nic(Some(nic));
        place.rail.with(|rail| rail.take_nic(queue))
    }

    fn add(&self, nic: Arc<dyn Nic>) -> Result<()> {
        let place = self.rdma().places.fill(nic.clone(), true)?;
        self.registrar.set_nic(place.index, Some(nic.clone()));
        self.rdma().offer(&place.name);
        self.list(place, nic.info(), "has come up");
        self.peers.all().iter().for_each(|peer| peer.drive(Router::meet_again));
        let count = self.context.nic_count();
        for target in self.context.links.targets.each() {
            target.post(move |target| target.announce_nics(Instant::now(), count));
        }
        Ok(())
    }

    /// Puts the NIC's address in the metadata.
    fn list(&self, place: &Place, info: &NicInfo, news: &str) {
        *lock(&place.info) = info.clone();
        subnets::admit_nic(&self.context.directory, info);
        self.context.regions.note_change();
        self.publication.note_change();
        let NicInfo { name, gid, gid_index, lid, .. } = info;
        log::warn!("{name} {news}: using GID {} (index {gid_index}) and LID {lid}", Ipv6Addr::from(*gid));
    }
}
