//! The formats of strings, as patterns. Each leaves out a few rare spellings, and allows nothing that is invalid.

use std::sync::LazyLock;

static PATTERNS: LazyLock<[(&str, String); 10]> = LazyLock::new(|| {
    let year = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])";
    let by_four = "(0[48]|[2468][048]|[13579][26])";
    let day = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    let date = format!("({year}-{day}|([0-9]{{2}}{by_four}|{by_four}00)-02-29)");
    let clock = "([01][0-9]|2[0-3]):[0-5][0-9]";
    let time = format!(r"{clock}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{clock})");
    let hours = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
    let days = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)";

    let label = "[A-Za-z0-9]([A-Za-z0-9-]{0,38}[A-Za-z0-9])?";
    let host = format!(r"{label}(\.{label}){{0,5}}");
    let mailbox = r"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*";
    let octet = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
    let group = "[0-9A-Fa-f]{1,4}";
    let groups = |most: usize| format!("({group}(:{group}){{0,{}}})?", most - 1);
    let shortened = Vec::from_iter((1..7).map(|before| format!("{}::{}", groups(before), groups(7 - before))));

    let letter = |more: &str| format!("([A-Za-z0-9._~!$&'()*+,;={more}-]|%[0-9A-Fa-f]{{2}})");
    let (segment, tail) = (letter(":@"), letter(":@/?"));
    let authority = format!("({}*@)?{}*(:[0-9]+)?", letter(":"), letter(""));
    let path = format!("(//{authority}|/?{segment}+)(/{segment}*)*");
    [
        ("date-time", format!("{date}T{time}")),
        ("date", date),
        ("time", time),
        ("duration", format!("P({days}({hours})?|{hours}|[0-9]+W)")),
        ("email", format!(r"{mailbox}@{label}\.{host}")),
        ("hostname", host),
        ("ipv4", format!(r"{octet}(\.{octet}){{3}}")),
        ("ipv6", format!("{group}(:{group}){{7}}|{}", shortened.join("|"))),
        ("uuid", "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}".to_owned()),
        ("uri", format!(r"[A-Za-z][A-Za-z0-9+.-]*:{path}(\?{tail}*)?(#{tail}*)?")),
    ]
    .map(|(name, pattern)| (name, format!("^(?:{pattern})$")))
});

pub fn format_pattern<'a>(name: &str) -> Option<&'a str> {
    PATTERNS.iter().find(|(known, _)| *known == name).map(|(_, pattern)| pattern.as_str())
}
