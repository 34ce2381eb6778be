//! The clients alone, against the real stores.

use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::os::fd::FromRawFd;
use std::process::Command;
use std::sync::Barrier;
use std::thread;

use weir::internal::base::error::ErrorKind;
use weir::internal::directory::store::{self, RedisLogin};

use crate::process::{for_each, reserve_port};
use crate::server::{Kind, STORES, Server, with_words};
use crate::stand_in::{StandIn, absent};
use crate::{PASSWORD, USER, assert_fails, eventually, open};

const KEY: &str = "mooncake/ram/n:1";

#[test]
fn values_are_stored_replaced_and_deleted() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let client = server.client();
        assert_eq!(client.get(KEY), Ok(None));
        client.delete(KEY).unwrap();
        let binary: Vec<u8> = (0..=255).cycle().take(900_000).collect();
        for value in [b"{}".as_slice(), &binary, b"$1\r\n"] {
            client.put(KEY, value).unwrap();
            assert!(client.get(KEY).unwrap().unwrap() == value);
        }
        client.delete(KEY).unwrap();
        assert_eq!(client.get(KEY), Ok(None));

        // Pairs of these would be one key if they were escaped wrongly.
        let names = ["a", "a b", "a+b", "a%20b", "a&key=b", "a#b", "a?b", "a\r\nDEL b", "a\"é\\", "[::1]:80"];
        let keys = names.map(|name| format!("mooncake/{name}"));
        keys.iter().for_each(|key| client.put(key, key.as_bytes()).unwrap());
        keys.iter().for_each(|key| assert_eq!(client.get(key), Ok(Some(key.clone().into()))));

        thread::scope(|scope| {
            for key in &keys {
                let client = &client;
                scope.spawn(move || {
                    (0..20).for_each(|_| assert_eq!(client.get(key), Ok(Some(key.clone().into()))))
                });
            }
        });
    });
}

#[test]
fn of_clients_that_replace_one_record_one_succeeds() {
    for_each(STORES, |kind| {
        const META: &str = "mooncake/rpc_meta/n";
        let server = Server::start(kind);
        let (client, together) = (server.client(), Barrier::new(4));
        let mut old = b"dead".to_vec();
        assert_eq!(client.create(META, &old), Ok(true));
        for round in 0..10 {
            client.put(KEY, b"1").unwrap();
            let replace = |new: Vec<u8>| {
                together.wait();
                client.delete_if(META, &old, KEY).unwrap();
                client.create(META, &new).unwrap().then_some(new)
            };
            let winners: Vec<_> = thread::scope(|scope| {
                let rivals = [0, 1, 2, 3].map(|rival| scope.spawn(move || replace(vec![round, rival])));
                rivals.into_iter().filter_map(|rival| rival.join().unwrap()).collect()
            });
            assert_eq!((winners.len(), client.get(KEY)), (1, Ok(None)));

            // One that comes late deletes nothing.
            client.put(KEY, b"2").unwrap();
            client.delete_if(META, &old, KEY).unwrap();
            old = client.get(META).unwrap().unwrap();
            assert_eq!((&old, client.get(KEY)), (&winners[0], Ok(Some(b"2".into()))));
        }
    });
}

#[test]
fn a_client_outlives_its_store() {
    for_each(STORES, |kind| {
        let mut server = Server::start(kind);
        let (client, address) = (server.client(), format!("127.0.0.1:{}", server.port));
        client.put(KEY, b"1").unwrap();
        server.restart();
        assert_eq!(client.get(KEY), Ok(None));
        client.put(KEY, b"2").unwrap();
        assert_eq!(server.client().get(KEY), Ok(Some(b"2".into())));

        server.process().freeze();
        assert_fails(client.get(KEY), ErrorKind::Store, &[&address, "did not answer within 3s"]);
        server.process().thaw();
        // The late answer must not be taken for this one.
        assert_eq!(client.get("mooncake/other"), Ok(None));

        server.kill();
        assert_fails(client.get(KEY), ErrorKind::Store, &[&address, KEY, "nothing listens"]);
        assert_fails(client.put(KEY, b"3"), ErrorKind::Store, &["nothing listens"]);
        assert_fails(client.delete(KEY), ErrorKind::Store, &["nothing listens"]);
    });
}

#[test]
fn a_forked_child_keeps_no_connection() {
    for_each(STORES, |kind| {
        let server = Server::start(kind);
        let client = server.client();
        client.put(KEY, b"1").unwrap();
        let connections = || {
            let leads_to_store = |&fd: &i32| {
                // SAFETY: it is never closed, and what is no socket only fails `peer_addr`.
                let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
                socket.peer_addr().is_ok_and(|peer| peer.port() == server.port)
            };
            (0..256).filter(leads_to_store).count() as i32
        };
        assert_eq!(connections(), 1);
        let mut status = -1;
        // SAFETY: the child only makes system calls.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(connections()),
                child => libc::waitpid(child, &mut status, 0),
            }
        };
        assert_eq!((status, connections()), (0, 1));
        assert_eq!(client.get(KEY), Ok(Some(b"1".into())));
    });
}

#[test]
fn http_refusals_name_their_cure() {
    for_each(&[Kind::Python, Kind::Master], |kind| {
        let server = Server::start(kind);
        let client = server.client();
        client.put("mooncake/rpc_meta/n", b"1").unwrap();
        assert_fails(client.put("mooncake/rpc_meta/n", b"2"), ErrorKind::Store, &["400", "no other engine"]);
        let pathless = open(&format!("http://127.0.0.1:{}", server.port));
        assert_fails(pathless.put(KEY, b"1"), ErrorKind::Store, &["404", "/metadata"]);
        let large = client.put(KEY, &vec![b'1'; 1_100_000]);
        match kind {
            Kind::Python => assert_fails(large, ErrorKind::Store, &["413", "mooncake_master"]),
            _ => large.unwrap(),
        }
        let loose = open(&format!(" HTTP://localhost:{}/metadata/?tenant=a#top\r\n", server.port));
        assert_eq!(loose.get("mooncake/rpc_meta/n"), Ok(Some(b"1".into())));
    });
}

#[test]
fn etcd_fails_over_and_stays() {
    for_each(&[Kind::Etcd], |kind| {
        let (mut first, mut second, mut third) = (Server::new(kind), Server::new(kind), Server::new(kind));
        let commands = [&first, &second, &third].map(|member| member.etcd(&[&first, &second, &third], &[]));
        for (member, command) in [&mut first, &mut second, &mut third].into_iter().zip(commands) {
            let port = member.port;
            member.run(command, || TcpStream::connect(("127.0.0.1", port)).is_ok());
        }
        let [a, b, c] = [&first, &second, &third].map(|member| format!("127.0.0.1:{}", member.port));
        eventually("a leader", || first.client().put(KEY, b"1").is_ok());
        let client = open(&format!("{a}, {b};{c}"));
        first.kill();
        eventually("a new leader", || {
            [&second, &third].iter().all(|member| member.client().get(KEY).is_ok())
        });
        assert_eq!(client.get(KEY), Ok(Some(b"1".into())));

        // Going back to the first endpoint would now find the key absent.
        let empty = StandIn::answering(first.port, move |_| absent(kind));
        assert_eq!(client.get(KEY), Ok(Some(b"1".into())));
        let dead = reserve_port();
        for listed in [format!("ETCD://127.0.0.1:{dead};etcd://{b}/,"), format!("etcd://http://{c}")] {
            assert_eq!(open(&listed).get(KEY), Ok(Some(b"1".into())));
        }
        drop((empty, second, third));
        assert_fails(client.get(KEY), ErrorKind::Store, &[&a, &b, &c, "nothing listens"]);
    });
}

#[test]
fn etcd_refusals_name_their_cure() {
    for_each(&[Kind::Etcd], |kind| {
        let mut server = Server::start(kind);
        let client = server.client();
        for bytes in [1_600_000, 2_200_000] {
            assert_fails(client.put(KEY, &vec![0; bytes]), ErrorKind::Store, &["--max-request-bytes"]);
        }
        client.put(KEY, b"").unwrap();
        assert_eq!(client.get(KEY), Ok(Some(Vec::new())));

        server.kill();
        let is_ready = || client.get(KEY).is_err_and(|why| why.message().contains("status"));
        server.run(server.etcd(&[&server], &[("enable-grpc-gateway", false.into())]), is_ready);
        assert_fails(client.get(KEY), ErrorKind::Store, &["enable-grpc-gateway: true"]);
    });
}

#[test]
fn etcd_at_its_quota_names_a_cure_that_works() {
    for_each(&[Kind::Etcd], |kind| {
        let mut server = Server::new(kind);
        let (client, value) = (server.client(), vec![1; 100_000]);
        let etcd = server.etcd(&[&server], &[("quota-backend-bytes", 1_000_000.into())]);
        server.run(etcd, || client.get(KEY).is_ok());
        let etcdctl = |words: &str| {
            let words = format!("--endpoints 127.0.0.1:{} --command-timeout 60s {words}", server.port);
            let output = with_words(Command::new("etcdctl"), &words).output().expect("etcdctl is installed");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        };
        eventually("the quota", || client.put(KEY, &value).is_err());
        let cure =
            ["etcdctl compact", "etcdctl defrag --cluster", "etcdctl alarm disarm", "--auto-compaction"];
        assert_fails(client.put(KEY, b"1"), ErrorKind::Store, &cure);
        assert_fails(client.create("mooncake/rpc_meta/n", b"1"), ErrorKind::Store, &cure);
        assert!(client.get(KEY).unwrap().unwrap() == value);

        let status: serde_json::Value = serde_json::from_slice(&etcdctl("endpoint status -w json")).unwrap();
        etcdctl(&format!("compact --physical {}", status[0]["Status"]["header"]["revision"]));
        etcdctl("defrag --cluster");
        etcdctl("alarm disarm");
        client.put(KEY, &value).unwrap();
    });
}

#[test]
fn redis_logs_in_and_selects_its_database() {
    for_each(&[Kind::Redis], |kind| {
        let server = Server::start(kind);
        let at = format!("127.0.0.1:{}", server.port);
        server.client().put(KEY, b"in 3").unwrap();
        let mut cli =
            with_words(Command::new("redis-cli"), &format!("-h 127.0.0.1 -p {} -n 3 get {KEY}", server.port));
        assert_eq!(
            cli.env("REDISCLI_AUTH", format!("default-{PASSWORD}")).output().unwrap().stdout,
            b"in 3\n"
        );

        let login = |username: &str, password: &str, database| RedisLogin {
            username: Some(username.into()),
            password: Some(password.into()),
            database: Some(database),
        };
        let get = |connection: String, login| store::open(&connection, login).unwrap().get(KEY);
        let found = Ok(Some(b"in 3".to_vec()));
        assert_eq!(get(format!("Redis://{USER}:{PASSWORD}@{at}/3/"), RedisLogin::default()), found);
        assert_eq!(get(format!("redis://:default-{PASSWORD}@{at}/3"), RedisLogin::default()), found);
        assert_eq!(get(format!("redis://{at}/"), login(USER, PASSWORD, 3)), found);
        assert_eq!(get(format!("redis://{USER}@{at}"), login("other", PASSWORD, 3)), found);
        assert_eq!(get(server.connection(), login("other", "wrong", 1)), found);
        assert_eq!(get(format!("redis://{at}/0"), login(USER, PASSWORD, 3)), Ok(None));

        for (connection, login, words) in [
            (format!("redis://{at}"), RedisLogin::default(), ["NOAUTH", "MC_REDIS_PASSWORD"]),
            (format!("redis://{USER}:hunter2@{at}"), RedisLogin::default(), ["WRONGPASS", &at]),
            (format!("redis://hunter2@{at}"), RedisLogin::default(), ["WRONGPASS", "user:password@"]),
            (format!("redis://{at}"), login(USER, PASSWORD, 99), ["SELECT", "MC_REDIS_DB_INDEX"]),
        ] {
            assert_fails(get(connection, login), ErrorKind::Store, &words);
        }
        assert_fails(server.client().get("elsewhere"), ErrorKind::Store, &["NOPERM", "mooncake/*"]);
    });
}

/// Without AUTH, Redis itself echoes the password in its error.
#[test]
fn a_redis_that_echoes_the_password_is_not_quoted() {
    for_each(&[Kind::Redis], |kind| {
        let mut server = Server::new(kind);
        let options = format!("--bind 127.0.0.1 --port {} --rename-command AUTH LOGIN", server.port);
        let plain = open(&format!("redis://127.0.0.1:{}", server.port));
        server.run(with_words(Command::new("redis-server"), &options), || plain.get(KEY).is_ok());
        assert_fails(server.client().get(KEY), ErrorKind::Store, &["refused AUTH"]);
    });
}
