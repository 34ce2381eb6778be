//! Installing TCP and RDMA, and finding NICs for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use super::nic_watch::{LOOK_PAUSE, NicWatch};
use super::peers::Peers;
use super::publication::Publication;
use super::registrar::Registrar;
use super::subnets;
use crate::base::error::{ErrorKind, Result};
use crate::base::runtime::sleep;
use crate::base::settings::Settings;
use crate::directory::blocking::Blocking;
use crate::link::rdma::Rdma;
use crate::link::rdma::discover::{Discovered, choose, custom_topology, discover, open_if_up};
use crate::link::rdma::survey::{allowed, survey};
use crate::peer::Router;
use crate::wire::topology::Topology;

#[derive(Clone)]
pub struct Transports {
    pub(super) context: Arc<Context>,
    pub(super) registrar: Arc<Registrar>,
    pub(super) peers: Arc<Peers>,
    pub(super) publication: Arc<Publication>,
}

pub struct Overview {
    pub rpc_port: u16,
    pub has_tcp: bool,
    /// Of the NICs in use: empty without RDMA.
    pub topology: Topology,
}

/// Each NUMA node with its usable NICs, of those in `names` if there are any. Needs no engine.
pub fn find_nics(names: &[&str]) -> Result<Topology> {
    Ok(survey(names, &Settings::from_environment()?.rdma))
}

impl Transports {
    pub fn overview(&self) -> Overview {
        Overview {
            rpc_port: self.context.rpc_port(),
            has_tcp: self.context.notes.has_tcp.load(Relaxed),
            topology: self.context.rdma().map(|rdma| (*rdma.regions.topology()).clone()).unwrap_or_default(),
        }
    }

    pub fn install_tcp(&self) {
        self.context.notes.has_tcp.store(true, Relaxed);
        self.republish();
    }

    /// For Mooncake's NVLink transports. Peers on this host get shared memory, and with it GPU rings, even beside RDMA.
    pub fn install_nvlink(&self) {
        self.context.notes.has_nvlink.store(true, Relaxed);
        if !self.context.has_transport() {
            self.install_tcp();
        }
    }

    /// `topology` chooses the NICs; one that names none takes them all. A second call changes nothing.
    pub fn install_rdma(&self, topology: Topology) -> Result<()> {
        if self.context.rdma().is_some() || self.stays_on_tls() {
            return Ok(());
        }
        let settings = &self.context.settings.rdma;
        self.install_nics(discover(choose(topology, settings)?, settings)?).map(|()| self.republish())
    }

    /// RDMA if there is a device, else TCP. `MC_FORCE_TCP` and `MC_FORCE_HCA` leave no choice.
    pub fn install_best(&self) -> Result<()> {
        self.install_best_of(|| Ok(Topology::default()))
    }

    fn install_best_of(&self, nics: impl FnOnce() -> Result<Topology>) -> Result<()> {
        if self.context.settings.force_tcp {
            self.context.notes.rdma_obstacle.get_or_init(|| "MC_FORCE_TCP is set".into());
            return Ok(());
        } else if self.context.rdma().is_some() || self.stays_on_tls() {
            return Ok(());
        }
        let settings = &self.context.settings.rdma;
        let wanted = nics().and_then(|nics| choose(nics, settings));
        let found = wanted.clone().and_then(|nics| discover(nics, settings));
        let awaited = wanted.ok().filter(|_| found.is_err());
        if let Err(why) = found.and_then(|nics| self.install_nics(nics)).map(|()| self.republish()) {
            if self.context.settings.force_rdma {
                return Err(why.context("MC_FORCE_HCA is set"));
            } else if why.kind() == ErrorKind::Invalid {
                return Err(why);
            }
            let has_device = crate::link::rdma::verbs::device_names().is_ok_and(|names| !names.is_empty());
            log::log!(
                if has_device { log::Level::Warn } else { log::Level::Info },
                "using TCP, not RDMA: {why}"
            );
            if has_device {
                self.context.notes.rdma_obstacle.get_or_init(|| why.to_string());
                awaited
                    .into_iter()
                    .for_each(|nics| self.context.runtime.spawn(self.clone().await_a_port(nics)));
            }
            self.install_tcp();
        }
        Ok(())
    }

    /// Adds the RDMA link once one of the NICs can be opened. It starts with none, so that no lock of the registrar's
    /// is held while a NIC pins the regions.
    async fn await_a_port(self, topology: Topology) {
        let threads = Blocking::default();
        while self.context.links.rdma.get().is_none() {
            sleep(LOOK_PAUSE).await;
            let (this, topology) = (self.clone(), topology.clone());
            let look = move || {
                let can_open = |name: &str| open_if_up(name, &this.context.settings.rdma.nic).is_ok();
                if this.context.links.rdma.get().is_some() || !topology.devices().into_iter().any(can_open) {
                    return Ok(());
                }
                this.context.notes.began_on_tcp.store(true, Relaxed);
                this.install_nics(Discovered { nics: Vec::new(), topology })
            };
            if let Err(why) = async { threads.run(look)?.get().await }.await {
                crate::base::logging::warn_once(&format!("a port is up, but Weir stays on TCP: {why}"));
            }
        }
    }

    /// As `install_best`, with the NICs that `names` allows. `MC_CUSTOM_TOPO_JSON` comes first.
    pub fn install_best_among(&self, names: &[&str]) -> Result<()> {
        let settings = &self.context.settings.rdma;
        self.install_best_of(|| custom_topology(settings).map_or_else(|| allowed(names, settings), Ok))
    }

    /// With `WEIR_ENCRYPT=all` TCP takes the place of RDMA, so that no NIC is ever given a key to user memory.
    fn stays_on_tls(&self) -> bool {
        if self.context.settings.encrypts_all {
            self.context.notes.rdma_obstacle.get_or_init(|| "WEIR_ENCRYPT is all".into());
            self.install_tcp();
        }
        self.context.settings.encrypts_all
    }

    /// Starts the RDMA link on NICs that are already open.
    pub fn install_nics(&self, nics: Discovered) -> Result<()> {
        let (Context { runtime, directory, .. }, for_rails) = (&*self.context, self.context.for_rails());
        nics.nics.iter().for_each(|nic| subnets::admit_nic(directory, nic.info()));
        if self.registrar.add_rdma(|| Rdma::start(nics, &for_rails, runtime, directory))? {
            let Self { context, registrar, peers, publication } = self.clone();
            NicWatch { context, registrar, peers, publication }.start();
            // Peers that were opened earlier choose their link again at their next use.
            self.peers.all().iter().for_each(|peer| peer.drive(Router::hang_up_if_idle));
        }
        Ok(())
    }

    fn republish(&self) {
        self.publication.note_change();
        self.publication.await_publication();
    }
}
