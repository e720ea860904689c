//! Takes host names and UUIDs out of the paths in a capture. Readers leave out the rest by keeping only what they use.

use std::collections::BTreeSet;

/// Names in these folders are the system's, even where a host happens to be called `nvme` or `cuda`.
const SYSTEM_FOLDERS: &[&str] =
    &["/proc/", "/sys/", "/dev/", "/run/udev/", "/lib/", "/usr/lib/", "/usr/local/cuda", "/etc/cufile.json"];
/// Inside those, and yet named by people or after the host.
const NAMED_FOLDERS: &[&str] = &["/dev/shm/", "/dev/mapper/", "/dev/md/"];
/// Its links are named after serial numbers and UUIDs of any shape.
const DISK_LINKS: &str = "/dev/disk/by-";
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

    /// A file's text, in which a path is a quoted string or else a word.
    pub(crate) fn redact(&mut self, text: &str) -> String {
        let (mut clean, mut rest) = (String::with_capacity(text.len()), text);
        while !rest.is_empty() {
            let (word, after) = rest.split_at(word_length(rest));
            let (quote, word) = word.split_at(usize::from(word.starts_with('"')));
            clean += quote;
            clean += &self.redact_word(word, word.contains('/'));
            rest = after;
        }
        clean
    }

    /// One path, which may be relative or hold spaces.
    pub(crate) fn redact_path(&mut self, path: &str) -> String {
        self.redact_word(path, true)
    }

    fn redact_word(&mut self, word: &str, is_path: bool) -> String {
        if let Some((kind, name)) = word.strip_prefix(DISK_LINKS).and_then(|rest| rest.split_once('/')) {
            let (name, end) = name.split_at(name.find([' ', '\n', '"']).unwrap_or(name.len()));
            let name = if name.starts_with(UUID) { name.into() } else { format!("{UUID}{}", self.number_of(name)) };
            return format!("{DISK_LINKS}{kind}/{name}{end}");
        }
        let is_in = |folders: &[&str]| folders.iter().any(|folder| word.starts_with(folder));
        let personal = is_path && (is_in(NAMED_FOLDERS) || !is_in(SYSTEM_FOLDERS));
        let (mut clean, mut rest) = (String::new(), word);
        while let Some(first) = rest.chars().next() {
            // mountinfo writes a space as \040.
            let starts_name = personal && (!clean.ends_with(char::is_alphanumeric) || clean.ends_with("\\040"));
            let length = if let Some(uuid) = leading_uuid(rest).or_else(|| bare_uuid(rest).filter(|_| starts_name)) {
                clean += &format!("{UUID}{}", self.number_of(uuid));
                uuid.len()
            } else if let Some(host) = self.leading_host(rest).filter(|_| starts_name) {
                clean += HOST;
                host.len()
            } else {
                clean.push(first);
                first.len_utf8()
            };
            rest = &rest[length..];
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

/// Up to and with the closing quote of a string, or else the next space.
fn word_length(text: &str) -> usize {
    let (is_quoted, mut is_escaped) = (text.starts_with('"'), false);
    let ends = |byte: u8| {
        let was_escaped = is_escaped;
        is_escaped = byte == b'\\' && !was_escaped;
        if is_quoted { byte == b'\n' || (byte == b'"' && !was_escaped) } else { byte.is_ascii_whitespace() }
    };
    text.bytes().skip(usize::from(is_quoted)).position(ends).map_or(text.len(), |at| at + 1 + usize::from(is_quoted))
}

pub(crate) fn may_be_redacted(text: &str) -> bool {
    text.contains(HOST) || text.contains(UUID)
}

fn leading_uuid(text: &str) -> Option<&str> {
    let fits = |(byte, shape): (u8, &u8)| if *shape == b'x' { byte.is_ascii_hexdigit() } else { byte == *shape };
    text.get(..UUID_SHAPE.len()).filter(|head| head.bytes().zip(UUID_SHAPE).all(fits))
}

/// A UUID without its dashes, or the serial number that an NTFS volume is mounted under.
fn bare_uuid(text: &str) -> Option<&str> {
    let name = &text[..text.bytes().take_while(u8::is_ascii_alphanumeric).count()];
    (matches!(name.len(), 16 | 32) && name.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(name)
}
