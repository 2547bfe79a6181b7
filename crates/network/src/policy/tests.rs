use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::Ipv4Net;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// The closed IPv4 ranges, written apart from the code that matches them.
const CLOSED: [&str; 16] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/4",
    "240.0.0.0/4",
];

fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| text.to_string()).collect()
}

fn parse(allow: Option<&[&str]>, deny: &[&str]) -> Result<Rules> {
    let mut rules = NetworkRules::default();
    (rules.allow, rules.deny) = (allow.map(strings), strings(deny));
    Rules::parse(&rules)
}

fn judge(rules: &Rules, open: &[&str], to: &str, names: &[&str]) -> Result<(), Reason> {
    let open: Vec<_> = open.iter().map(|text| Opening::parse(text).unwrap()).collect();
    let address = to.parse().unwrap_or_else(|_| SocketAddr::new(to.parse().unwrap(), 443));
    let names = strings(names);
    let to = Destination { address, is_the_host: false, names: &names };
    rules.judge_address(&open, &to).and(rules.judge_lists(&to))
}

fn forms(address: Ipv4Addr) -> [String; 4] {
    let bits = u128::from(address.to_bits());
    let nat64 = Ipv6Addr::from(0x64_ff9b << 96 | bits);
    let six_to_four = Ipv6Addr::from(0x2002 << 112 | bits << 80 | 1);
    [IpAddr::from(address), address.to_ipv6_mapped().into(), nat64.into(), six_to_four.into()]
        .map(|form| form.to_string())
}

/// Any address, or one at the edge of a closed range.
fn addresses() -> impl Strategy<Value = Ipv4Addr> {
    let edges = CLOSED.iter().flat_map(|range| {
        let range: Ipv4Net = range.parse().unwrap();
        let (first, last) = (range.network().to_bits(), range.broadcast().to_bits());
        [first.wrapping_sub(1), first, last, last.wrapping_add(1)]
    });
    prop_oneof![any::<u32>(), proptest::sample::select(edges.collect::<Vec<_>>())]
        .prop_map(Ipv4Addr::from)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_rule_and_no_form_of_an_address_opens_what_is_closed(address in addresses()) {
        let is_closed = CLOSED.iter().any(|net| net.parse::<Ipv4Net>().unwrap().contains(&address));
        let text = address.to_string();
        for allow in [None, Some(&["0.0.0.0/0"][..]), Some(&[&text]), Some(&["a.test"])] {
            for form in forms(address) {
                let verdict = judge(&parse(allow, &[]).unwrap(), &[], &form, &["a.test"]);
                prop_assert_eq!(verdict.is_err(), is_closed, "{}", form);
            }
        }
    }

    #[test]
    fn a_denied_range_wins_over_everything(address in addresses(), length in 0..=32u8) {
        let rules = parse(Some(&["0.0.0.0/0", "a.test"]), &[&format!("{address}/{length}")]);
        let rules = rules.unwrap();
        for form in forms(address) {
            let verdict = judge(&rules, &["0.0.0.0/0"], &form, &["a.test"]);
            prop_assert!(matches!(verdict, Err(Reason::Denied(_))), "{}", form);
        }
    }

    #[test]
    fn an_entry_that_parses_reads_back_as_itself(text in "[0-9a-cA*.:/_ é-]{0,12}") {
        if let Ok(entry) = Entry::parse(&text) {
            let shown = entry.to_string();
            prop_assert_eq!(Entry::parse(&shown).unwrap().to_string(), shown);
        }
    }
}

#[test]
fn only_global_ipv6_is_open() {
    let rules = parse(None, &[]).unwrap();
    for closed in [
        "::",
        "::1",
        "::10.0.0.1",
        "fe80::1",
        "fec0::1",
        "fd00:ec2::254",
        "ff02::1",
        "2001::1",
        "2001:db8::1",
        "64:ff9b:1::1",
        "::ffff:0:10.0.0.1",
    ] {
        assert!(matches!(judge(&rules, &[], closed, &[]), Err(Reason::Closed(_))), "{closed}");
    }
    assert_eq!(judge(&rules, &[], "2a00::1", &[]), Ok(()));
}

#[test]
fn the_hosts_own_address_is_closed_until_opened() {
    let rules = parse(None, &[]).unwrap();
    let to = Destination { address: ([11, 0, 0, 1], 80).into(), is_the_host: true, names: &[] };
    assert_eq!(rules.judge_address(&[], &to), Err(Reason::Closed("the host's own address")));
    assert_eq!(rules.judge_address(&[Opening::parse("11.0.0.1:80").unwrap()], &to), Ok(()));
}

#[test]
fn an_opening_has_its_range_and_port_and_never_loopback() {
    let rules = parse(None, &[]).unwrap();
    let open = ["10.1.0.0/16:5432", "192.168.0.7", "[fd00::1]:80", "0.0.0.0/0:9"];
    for to in ["10.1.2.3:5432", "192.168.0.7:1", "[fd00::1]:80", "[::ffff:192.168.0.7]:2"] {
        assert_eq!(judge(&rules, &open, to, &[]), Ok(()), "{to}");
    }
    for to in ["10.1.2.3:22", "10.2.0.0:5432", "192.168.0.8:1", "127.0.0.11:9", "0.0.0.0:9"] {
        assert!(judge(&rules, &open, to, &[]).is_err(), "{to}");
    }
    for wrong in ["", "a.test", "10.0.0.0/33", "10.0.0.1:0", "10.0.0.1:65536", "127.0.0.1:80"] {
        assert!(Opening::parse(wrong).unwrap_err().message.contains(&format!("{wrong:?}")));
    }
}

#[test]
fn names_match_whole_labels() {
    let rules = parse(Some(&["A.test.", "*.b.test"]), &["no.b.test"]).unwrap();
    for name in ["a.test", "x.b.test", "x.y.b.test"] {
        assert_eq!(rules.judge_lookup(name), Ok(()));
        assert_eq!(judge(&rules, &[], "11.0.0.1", &["other.test", name]), Ok(()));
    }
    for name in ["x.a.test", "xa.test", "b.test", "xb.test", "a.test.other"] {
        assert_eq!(rules.judge_lookup(name), Err(Reason::NotAllowed));
        assert_eq!(judge(&rules, &[], "11.0.0.1", &[name]), Err(Reason::NotAllowed));
    }
    let denied = Err(Reason::Denied("no.b.test".into()));
    assert_eq!(rules.judge_lookup("no.b.test"), denied);
    assert_eq!(judge(&rules, &[], "11.0.0.1", &["a.test", "no.b.test"]), denied);
}

#[test]
fn only_a_list_of_everywhere_decides_on_names_that_it_lacks() {
    let looks_up = |allow, deny| parse(allow, deny).unwrap().judge_lookup("a.test").is_ok();
    assert!(looks_up(None, &["11.0.0.0/8"]) && looks_up(Some(&["0.0.0.0/0"]), &[]));
    assert!(!looks_up(Some(&["11.0.0.0/8"]), &[]) && !looks_up(Some(&[]), &[]));
    assert!(!looks_up(None, &["0.0.0.0/0"]));
}

#[test]
fn a_wrong_entry_is_refused_by_name() {
    for wrong in [
        "",
        "*",
        "*.",
        "a.*.test",
        "https://a.test",
        "a.test:443",
        "a..test",
        "1.2.3",
        "1.2.3.256",
        "010.0.0.1",
        "1.2.3.4/33",
        "1.2.3.4:80",
        "bücher.test",
        " a.test",
    ] {
        let message = parse(None, &[wrong]).unwrap_err().message;
        assert!(message.starts_with(&format!("`deny`: {wrong:?}")), "{message}");
    }
    assert!(parse(Some(&["a.test"; limits::RULES + 1]), &[]).is_err());
}
