use crate::support::*;
use sandbank_store::*;
use std::time::Instant;
#[test]
#[ignore]
fn make_fixture() {
    let store = Store::open_folder("/work/main/tests/fixtures/store-v1".as_ref()).unwrap();
    let w = store.writer(GO).unwrap();
    let s = crate::fixture::build(&w).0;
    w.commit(s).unwrap();
}
fn cpu() -> f64 {
    let t = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    t.tv_sec as f64 + t.tv_nsec as f64 / 1e9
}
#[test]
#[ignore]
fn timing() {
    let out = std::process::Command::new("find")
        .args(["/work/main/bench/.work/workspace", "-type", "f"])
        .output()
        .unwrap()
        .stdout;
    let out = String::from_utf8(out).unwrap();
    let paths: Vec<_> = out.lines().collect();
    let d = tempfile::tempdir().unwrap();
    let store = Store::open_folder(&d.path().join("s")).unwrap();
    let (t, c) = (Instant::now(), cpu());
    let w = store.writer(GO).unwrap();
    let cs: Vec<Content> = std::thread::scope(|s| {
        let (w, paths) = (&w, &paths);
        [0, 1]
            .map(|k| {
                s.spawn(move || {
                    paths
                        .iter()
                        .skip(k)
                        .step_by(2)
                        .map(|p| {
                            let f = std::fs::File::open(p).unwrap();
                            w.put_file(&f, f.metadata().unwrap().len(), GO).unwrap()
                        })
                        .collect::<Vec<_>>()
                })
            })
            .into_iter()
            .flat_map(|h| h.join().unwrap())
            .collect()
    });
    let s = finish(w, &cs).unwrap();
    println!(
        "put {} files {} MB stored {} MB: {:?} cpu {:.2}",
        cs.len(),
        cs.iter().map(|c| c.size()).sum::<u64>() / 1000000,
        s.info.stored_bytes / 1000000,
        t.elapsed(),
        cpu() - c
    );
    println!(
        "{}",
        std::fs::read_to_string("/proc/self/status")
            .unwrap()
            .lines()
            .find(|l| l.starts_with("VmHWM"))
            .unwrap()
    );
    let mut v: Vec<_> = (0..51)
        .map(|i| {
            let t = Instant::now();
            save(&store, &[&noise(i, 100)]);
            t.elapsed()
        })
        .collect();
    v.sort();
    println!("tiny {:?}", v[25]);
    let mut v: Vec<_> = (0..51)
        .map(|i| {
            let t = Instant::now();
            store.hold(&format!("h{i}"), &store.snapshot(&s.info.id).unwrap()).unwrap();
            t.elapsed()
        })
        .collect();
    v.sort();
    println!("hold {:?}", v[25]);
    let store = Store::open_folder(&d.path().join("s")).unwrap();
    let (t, c) = (Instant::now(), cpu());
    std::thread::scope(|s| {
        for k in 0..2 {
            let (cs, store, d) = (&cs, &store, &d);
            s.spawn(move || {
                for (i, c) in cs.iter().enumerate().skip(k).step_by(2) {
                    let dir = d.path().join(format!("{k}-{}", i / 200));
                    if i % 200 < 2 {
                        std::fs::create_dir(&dir).unwrap();
                    }
                    store
                        .write_out(c, &std::fs::File::create(dir.join(i.to_string())).unwrap(), GO)
                        .unwrap()
                }
            });
        }
    });
    println!("out {:?} cpu {:.2}", t.elapsed(), cpu() - c);
}
#[test]
#[ignore]
fn azure() {
    let o = [
        ("endpoint", std::env::var("EP").unwrap()),
        ("account_name", "dummy".into()),
        ("account_key", "ZHVtbXlzZWNyZXQ=".into()),
    ]
    .map(|(a, b)| (a.to_string(), b))
    .into();
    let d = tempfile::tempdir().unwrap();
    let open = |n: &str| Store::open("az://box/p", &o, &d.path().join(n)).unwrap();
    let (a, b) = (open("a"), open("b"));
    let (x, y) = (noise(1, 10 << 20), noise(2, 3 << 20));
    let (s, t) = (save(&a, &[&x, &y]), save(&b, &[&y]));
    assert_holds(&b, &s, &[&x, &y]);
    a.hold("h", &t).unwrap();
    a.remove_snapshot(&s.info.id).unwrap();
    println!("{:?} {:?}", b.gc(GO).unwrap(), a.verify(GO).unwrap());
    assert_holds(&open("c"), &t, &[&y]);
    a.release("h").unwrap();
    a.release("h").unwrap();
    assert_eq!(a.snapshots().unwrap(), [t]);
    println!(
        "{:?} {:?}",
        a.snapshot(&s.info.id).err(),
        Store::open("az://nobox", &o, d.path()).err()
    );
}
