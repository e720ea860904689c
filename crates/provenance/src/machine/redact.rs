//! Takes host names and UUIDs out of the paths in a capture. Readers leave out the rest by keeping only what they use.

use std::collections::BTreeSet;

/// Names in these folders are the system's, even where a host happens to be called `nvme` or `cuda`.
const SYSTEM_FOLDERS: &[&str] =
    &["/proc/", "/sys/", "/dev/", "/run/udev/", "/lib/", "/usr/lib/", "/usr/local/cuda", "/etc/cufile.json"];
const HOST: &str = "HOSTNAME";
const UUID: &str = "UUID";
const UUID_SHAPE: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";

/// Replaces a name by the same stand-in wherever it occurs, so that paths still match each other.
pub(crate) struct Redactor {
    hosts: Vec<String>,
    uuids: Vec<String>,
}

impl Redactor {
    pub(crate) fn new(hosts: &BTreeSet<String>) -> Self {
        let short = |host: &'_ str| {
            host.split('.').next().filter(|label| label.contains(char::is_alphabetic)).map(String::from)
        };
        let mut hosts: Vec<_> = hosts.iter().flat_map(|host| [Some(host.clone()), short(host)]).flatten().collect();
        hosts.retain(|host| !host.is_empty());
        hosts.sort_by_key(|host| std::cmp::Reverse(host.len()));
        Self { hosts, uuids: Vec::new() }
    }

    pub(crate) fn redact(&mut self, text: &str) -> String {
        let mut clean = String::with_capacity(text.len());
        for word in text.split_inclusive(|c: char| c.is_whitespace() || c == '"') {
            let personal = word.contains('/') && !SYSTEM_FOLDERS.iter().any(|folder| word.starts_with(folder));
            let mut rest = word;
            while let Some(first) = rest.chars().next() {
                let length = if let Some(uuid) = leading_uuid(rest) {
                    clean += &format!("{UUID}{}", self.number_of(uuid));
                    uuid.len()
                } else if let Some(host) =
                    self.leading_host(rest).filter(|_| personal && !clean.ends_with(char::is_alphanumeric))
                {
                    clean += HOST;
                    host.len()
                } else {
                    clean.push(first);
                    first.len_utf8()
                };
                rest = &rest[length..];
            }
        }
        clean
    }

    fn leading_host<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.hosts.iter().find_map(|host| {
            let (head, rest) = text.split_at_checked(host.len())?;
            (head.eq_ignore_ascii_case(host) && !rest.starts_with(char::is_alphanumeric)).then_some(head)
        })
    }

    fn number_of(&mut self, uuid: &str) -> usize {
        self.uuids.iter().position(|known| known == uuid).unwrap_or_else(|| {
            self.uuids.push(uuid.into());
            self.uuids.len() - 1
        })
    }
}

pub(crate) fn may_be_redacted(text: &str) -> bool {
    text.contains(HOST) || text.contains(UUID)
}

fn leading_uuid(text: &str) -> Option<&str> {
    let fits = |(byte, shape): (u8, &u8)| if *shape == b'x' { byte.is_ascii_hexdigit() } else { byte == *shape };
    text.get(..UUID_SHAPE.len()).filter(|head| head.bytes().zip(UUID_SHAPE).all(fits))
}
