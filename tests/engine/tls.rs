//! Engines with a key: the handshake as the manual describes it, and replacing the key.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use ring::hkdf::{HKDF_SHA256, Salt};
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, Error, ServerConfig, ServerConnection};
use rustls::{SignatureScheme, StreamOwned};
use weir::internal::base::error::ErrorKind;
use weir::internal::directory::crypto::provider;
use weir::internal::wire::Op;

use super::node::{KEY, Node, TIMEOUT, eventually, key_file, pattern};
use super::port::{connect, frame, rest};
use super::relay::Relay;

const OTHER_KEY: &str = "another-horse-battery-staple";

/// Made from the manual's words, and not from the engine's code.
fn derive(key: &str, purpose: &str) -> [u8; 32] {
    let (mut secret, extracted) = ([0; 32], Salt::new(HKDF_SHA256, b"weir tls 1").extract(key.as_bytes()));
    extracted.expand(&[purpose.as_bytes()], HKDF_SHA256).unwrap().fill(&mut secret).unwrap();
    secret
}

fn name_of(key: &str) -> Vec<u8> {
    let digits: String = derive(key, "name")[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    format!("weir/{digits}").into()
}

/// Shows the public key of `shown`, and signs with the private key of `held`. Each is a key and a purpose.
fn credentials(shown: (&str, &str), held: (&str, &str)) -> Arc<CertifiedKey> {
    let [shown, held] = [shown, held].map(|(key, purpose)| {
        let prefix = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
        rustls::crypto::ring::sign::any_eddsa_type(&[&prefix[..], &derive(key, purpose)].concat().into())
            .unwrap()
    });
    Arc::new(CertifiedKey::new(vec![shown.public_key().unwrap().to_vec().into()], held))
}

#[derive(Debug)]
struct TrustsAll;

type Checked = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for TrustsAll {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        panic!("the engine spoke TLS 1.2")
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

/// Offers the name of `KEY`, which anybody who records a connection learns. Gives the start of what the engine says inside TLS.
fn probe_with(
    socket: impl Read + Write,
    credentials: Arc<CertifiedKey>,
    refreshes_keys: bool,
    bytes: u64,
) -> Vec<u8> {
    let mut config = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(TrustsAll))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(credentials)));
    config.alpn_protocols = vec![b"weir/later".into(), name_of(KEY)];
    let tls = ClientConnection::new(config.into(), "weir".try_into().unwrap()).unwrap();
    let (mut stream, mut answer) = (StreamOwned::new(tls, socket), Vec::new());
    // As rustls does by itself after 256 GiB.
    if refreshes_keys {
        stream.conn.complete_io(&mut stream.sock).unwrap();
        stream.conn.refresh_traffic_keys().unwrap();
    }
    let _ = stream.write_all(&frame(3, "{}")).and_then(|()| stream.take(bytes).read_to_end(&mut answer));
    answer
}

fn keyed(path: &str, memory: Vec<u8>) -> Node {
    Node::new(&[("WEIR_KEY_FILE", path), ("WEIR_SAME_HOST", "off")], memory)
}

#[test]
fn only_a_caller_that_holds_the_callers_private_key_is_answered() {
    let (node, good) = (keyed(key_file(), vec![0]), (KEY, "caller tcp"));
    for refreshes_keys in [false, true] {
        assert_eq!(
            probe_with(connect(&node), credentials(good, good), refreshes_keys, 100),
            frame(3, r#"{"status":"success"}"#)
        );
    }
    let (stranger, reflected) = ((OTHER_KEY, "caller tcp"), (KEY, "called tcp"));
    for (shown, held) in [(stranger, stranger), (good, stranger), (reflected, reflected)] {
        assert_eq!(
            probe_with(connect(&node), credentials(shown, held), false, 100),
            b"",
            "{shown:?} {held:?}"
        );
    }
    eventually("three refusals", || node.counter("access.refusals") == 3);
}

#[test]
fn a_handshake_for_tcp_cannot_be_relayed_to_the_socket_for_shared_memory() {
    let node = Node::new(&[("WEIR_KEY_FILE", key_file())], vec![0]);
    let identity = node.engine.peers.describe_segment(0, false).unwrap().metadata.identity().unwrap();
    let probe = |purpose: &str| {
        let socket =
            UnixStream::connect_addr(&SocketAddr::from_abstract_name(format!("weir-{identity}")).unwrap());
        let socket = socket.and_then(|socket| socket.set_read_timeout(Some(TIMEOUT)).map(|()| socket));
        probe_with(socket.unwrap(), credentials((KEY, purpose), (KEY, purpose)), false, 1)
    };
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap();
    assert_eq!(probe(&format!("caller weir-{identity} {}", namespace.display())), [1]);
    assert_eq!(probe(&format!("caller weir-{identity} net:[1]")), b"");
    assert_eq!(probe("caller tcp"), b"");
}

#[test]
fn a_listener_without_the_private_key_is_told_nothing() {
    let (node, good, stranger) = (keyed(key_file(), vec![0]), (KEY, "called tcp"), (OTHER_KEY, "called tcp"));
    for (shown, held) in [(stranger, stranger), (good, stranger), (good, good)] {
        let own = AlwaysResolvesServerRawPublicKeys::new(credentials(shown, held));
        let builder =
            ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions();
        let config = builder
            .unwrap()
            .with_client_cert_verifier(Arc::new(AsksForNothing))
            .with_cert_resolver(Arc::new(own));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let name = listener.local_addr().unwrap().to_string();
        let heard = std::thread::spawn(move || {
            let tls = ServerConnection::new(config.into()).unwrap();
            StreamOwned::new(tls, listener.accept().unwrap().0).read(&mut [0]).is_ok()
        });
        let why = node.engine.peers.probe(&name).unwrap_err();
        assert_eq!(heard.join().unwrap(), held == good, "{why}");
        assert_eq!(why.message().contains("could not prove the key"), held != good, "{why}");
    }
}

#[derive(Debug)]
struct AsksForNothing;

impl rustls::server::danger::ClientCertVerifier for AsksForNothing {
    fn offer_client_auth(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[rustls::DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<rustls::server::danger::ClientCertVerified, Error> {
        unreachable!()
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        unreachable!()
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer, _: &DigitallySignedStruct) -> Checked {
        unreachable!()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

#[test]
fn a_caller_with_another_key_or_an_earlier_release_gets_a_reason_and_no_public_key() {
    let node = keyed(key_file(), vec![0]);
    let refusal = |opening: &[u8]| {
        let mut socket = connect(&node);
        socket.write_all(opening).unwrap();
        let answer = rest(socket);
        assert_eq!(&answer[..8], b"WEIRAUTH");
        serde_json::from_slice::<serde_json::Value>(&answer[12..]).unwrap()
    };
    let earlier = refusal(b"WEIRAUTH\x02\0\0\0{}");
    assert!(
        earlier["step"] == "refusal" && earlier["reason"].as_str().unwrap().contains("upgraded together")
    );

    let (file, listener) =
        (KeyFile::holding("stranger", OTHER_KEY), TcpListener::bind("127.0.0.1:0").unwrap());
    let (stranger, name) = (keyed(file.path(), vec![0]), listener.local_addr().unwrap().to_string());
    let recorder = std::thread::spawn(move || {
        let (mut socket, mut hello): (TcpStream, _) = (listener.accept().unwrap().0, vec![0; 5]);
        socket.read_exact(&mut hello).unwrap();
        hello.resize(5 + usize::from(u16::from_be_bytes([hello[3], hello[4]])), 0);
        socket.read_exact(&mut hello[5..]).map(|()| hello).unwrap()
    });
    assert!(stranger.engine.peers.probe(&name).unwrap_err().message().contains("upgraded together"));
    assert!(
        refusal(&recorder.join().unwrap())["reason"].as_str().unwrap().contains("not the called engine's")
    );
}

/// The relay holds the rest of a record back while the target unregisters its region.
#[test]
fn unregistering_is_a_fence_in_the_middle_of_a_record() {
    const BYTES: usize = 64 << 10;
    let (writer, mut target) = (keyed(key_file(), pattern(1, BYTES)), keyed(key_file(), vec![0; BYTES]));
    let (relay, name) = Relay::to(target.engine.name());
    writer.engine.peers.open_segment(&name).unwrap();
    *relay.pause.lock().unwrap() = std::time::Duration::from_millis(10);
    let write = writer.start(&name, Op::Write, &writer.blocks(&target, BYTES));
    // SAFETY: the node keeps the buffer.
    eventually("the first record", || unsafe { (target.address as *const u8).read_volatile() } != 0);
    let gate = relay.gate.lock().unwrap();
    target.engine.registrar.unregister(&[target.address]).unwrap();
    target.memory().fill(0xee);
    drop(gate);
    let result = writer.finish(write);
    assert!(target.memory().iter().all(|&byte| byte == 0xee), "bytes landed after the fence");
    assert!(result.is_ok() || result.is_err_and(|why| why.message().contains("regist")));
}

#[test]
fn a_request_that_is_changed_on_its_way_is_sent_again() {
    let (mut reader, target) = (keyed(key_file(), vec![0; 4096]), keyed(key_file(), pattern(1, 4096)));
    let (relay, name) = Relay::to(target.engine.name());
    reader.engine.peers.open_segment(&name).unwrap();
    *relay.flip_after.lock().unwrap() = Some(20);
    assert_eq!(reader.transfer(&name, Op::Read, &reader.blocks(&target, 4096)), Ok(()));
    assert!(reader.memory() == pattern(1, 4096) && reader.counter("slices.replayed") == 1);
}

struct KeyFile(PathBuf);

impl KeyFile {
    fn holding(name: &str, key: &str) -> Self {
        let file = Self(format!("{}/{name}-{}.key", env!("CARGO_TARGET_TMPDIR"), std::process::id()).into());
        file.write(key);
        file
    }

    fn write(&self, key: &str) {
        std::fs::write(&self.0, key).unwrap();
    }

    fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }
}

impl Drop for KeyFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn meet(one: &Node, other: &Node) -> [Result<(), ErrorKind>; 2] {
    [(one, other), (other, one)]
        .map(|(from, to)| from.engine.peers.probe(to.engine.name()).map_err(|why| why.kind()))
}

#[test]
fn a_replaced_key_holds_beside_the_new_one_until_its_overlap_ends() {
    let (lasting, brief) = (KeyFile::holding("lasting", KEY), KeyFile::holding("brief", KEY));
    let (old, mut patient) = (keyed(key_file(), pattern(1, 4096)), keyed(lasting.path(), vec![0; 4096]));
    let hasty = Node::new(&[("WEIR_KEY_FILE", brief.path()), ("WEIR_KEY_OVERLAP", "0")], vec![0]);
    old.engine.peers.open_segment(patient.engine.name()).unwrap();
    lasting.write(OTHER_KEY);
    brief.write(OTHER_KEY);
    let new = keyed(lasting.path(), vec![0]);
    eventually("both to take the new key", || [meet(&patient, &new), meet(&hasty, &new)] == [[Ok(()); 2]; 2]);
    assert_eq!(meet(&patient, &old), [Ok(()); 2]);
    assert_eq!([meet(&hasty, &old), meet(&new, &old)], [[Err(ErrorKind::Denied); 2]; 2]);
    assert_eq!(old.transfer(patient.engine.name(), Op::Write, &old.blocks(&patient, 4096)), Ok(()));
    assert!(patient.memory() == pattern(1, 4096));
}

#[test]
fn a_key_file_that_is_emptied_deleted_or_planted_by_another_user_changes_nothing() {
    let (file, strangers) = (KeyFile::holding("spoilt", KEY), KeyFile::holding("planted", OTHER_KEY));
    let node = Node::new(&[("WEIR_KEY_FILE", file.path()), ("WEIR_KEY_OVERLAP", "0")], vec![0]);
    let (friend, stranger) = (keyed(key_file(), vec![0]), keyed(strangers.path(), vec![0]));
    let check = || {
        assert_eq!([meet(&node, &friend), meet(&node, &stranger)], [[Ok(()); 2], [Err(ErrorKind::Denied); 2]])
    };
    file.write("");
    check();
    std::fs::remove_file(&file.0).unwrap();
    check();
    file.write(OTHER_KEY);
    std::os::unix::fs::chown(&file.0, Some(54321), None).expect("this test needs root");
    check();
    std::fs::remove_file(&file.0).unwrap();
    std::os::unix::fs::symlink(&strangers.0, &file.0).unwrap();
    std::os::unix::fs::lchown(&file.0, Some(54321), None).unwrap();
    check();
}
