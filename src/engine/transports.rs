//! Installing TCP and RDMA, and finding NICs for that.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::context::Context;
use super::peers::Peers;
use super::publication::Publication;
use super::registrar::Registrar;
use super::subnets;
use crate::base::error::{ErrorKind, Result};
use crate::base::settings::Settings;
use crate::link::rdma::discover::{Discovered, custom_topology, discover};
use crate::link::rdma::survey::survey;
use crate::link::rdma::{Rdma, rail};
use crate::peer::Router;
use crate::wire::topology::Topology;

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
    Ok(survey(names, &Settings::from_environment()?.rdma).topology)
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

    /// `topology` chooses the NICs; one that names none takes them all. A second call changes nothing.
    pub fn install_rdma(&self, topology: Topology) -> Result<()> {
        if self.context.rdma().is_some() || self.stays_on_tls() {
            return Ok(());
        }
        self.install_nics(discover(topology, &self.context.settings.rdma)?).map(|()| self.republish())
    }

    /// RDMA if there is a device, else TCP. `MC_FORCE_TCP` and `MC_FORCE_HCA` leave no choice.
    pub fn install_best(&self) -> Result<()> {
        self.install_best_of(|| Ok(Topology::default()))
    }

    fn install_best_of(&self, nics: impl FnOnce() -> Result<Topology>) -> Result<()> {
        if self.context.settings.force_tcp {
            self.context.notes.rdma_obstacle.get_or_init(|| "MC_FORCE_TCP is set".into());
            return Ok(());
        } else if self.stays_on_tls() {
            return Ok(());
        }
        if let Err(why) = nics().and_then(|nics| self.install_rdma(nics)) {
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
            }
            self.install_tcp();
        }
        Ok(())
    }

    /// As `install_best`, with the topology of `find_nics`. `MC_CUSTOM_TOPO_JSON` comes first.
    pub fn install_best_among(&self, names: &[&str]) -> Result<()> {
        let settings = &self.context.settings.rdma;
        self.install_best_of(|| {
            custom_topology(settings).map_or_else(|| survey(names, settings).usable(), Ok)
        })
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
        let Context { own, settings, staging, counters, runtime, directory, .. } = &*self.context;
        let for_rails = rail::Context {
            own: own.clone(),
            settings: settings.clone(),
            staging: staging.clone(),
            counters: counters.clone(),
            announce_close: self.context.links.announcer(runtime.clone()),
        };
        nics.nics.iter().for_each(|nic| subnets::admit_nic(directory, nic.info()));
        if self.registrar.add_rdma(|| Rdma::start(nics, &for_rails, runtime, directory))? {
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
