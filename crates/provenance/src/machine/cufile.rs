//! The libcufile that is installed, and the configuration that it would start with.

use std::collections::BTreeMap;

use serde::Serialize;

use super::root::{Root, split_name};
use super::settings::{Settings, first_bad_line, parse_switch};

const CONFIG_FILES: [&str; 2] = ["/etc/cufile.json", "/usr/local/cuda/gds/cufile.json"];
const LIBRARY_FOLDERS: [&str; 4] =
    ["/usr/local/cuda/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64"];

#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Cufile {
    /// Whether it is in the system's folders. A Python wheel may bring another.
    pub(crate) installed: bool,
    pub(crate) version: Option<String>,
    pub(crate) config_file: Option<String>,
    pub(crate) config_bad_line: Option<usize>,
    pub(crate) settings: Settings,
    pub(crate) environment: BTreeMap<String, String>,
}

/// A switch, and the variable or key that set it.
pub(crate) struct Switch {
    pub(crate) on: bool,
    pub(crate) source: String,
}

impl Cufile {
    pub(crate) fn read(root: &Root, environment: &BTreeMap<String, String>) -> Self {
        let keep = |text: &str| match first_bad_line(text) {
            // No more than it takes to fail on the same line.
            Some(line) => "\n".repeat(line.saturating_sub(1)) + "?\n",
            None => Settings::scan(text).to_json(),
        };
        let named = environment.get("CUFILE_ENV_PATH_JSON").and_then(|path| std::path::absolute(path).ok());
        let mut paths = named.iter().filter_map(|path| path.to_str()).chain(CONFIG_FILES);
        let (config_file, text) =
            paths.find_map(|path| Some((path.into(), root.excerpt_of_head(path, 1 << 20, keep).ok()?))).unzip();
        let library = LIBRARY_FOLDERS.iter().find_map(|folder| root.resolve(&format!("{folder}/libcufile.so.0")).ok());
        Self {
            installed: library.is_some(),
            version: library.and_then(|path| {
                split_name(&path).1.strip_prefix("libcufile.so.").filter(|v| v.contains('.')).map(String::from)
            }),
            config_file,
            config_bad_line: text.as_deref().and_then(first_bad_line),
            settings: text.as_deref().map(Settings::scan).unwrap_or_default(),
            environment: environment.clone(),
        }
    }

    pub(crate) fn compat_forced(&self) -> Option<Switch> {
        self.switch("CUFILE_FORCE_COMPAT_MODE", "properties.force_compat_mode")
    }

    pub(crate) fn compat_allowed(&self) -> Option<Switch> {
        self.switch("CUFILE_ALLOW_COMPAT_MODE", "properties.allow_compat_mode")
    }

    pub(crate) fn p2pdma_enabled(&self) -> bool {
        self.switch("CUFILE_USE_PCIP2PDMA", "properties.use_pci_p2pdma").is_some_and(|switch| switch.on)
    }

    pub(crate) fn config_name(&self) -> &str {
        self.config_file.as_deref().unwrap_or("cufile.json")
    }

    /// The environment outranks the file.
    fn switch(&self, variable: &str, key: &str) -> Option<Switch> {
        let from_file = || {
            self.settings
                .switch(key)
                .map(|on| Switch { on, source: format!("{key} is {on} in {}", self.config_name()) })
        };
        let value = self.environment.get(variable);
        value
            .and_then(|value| {
                Some(Switch { on: parse_switch(value)?, source: format!("{variable} is set to {value}") })
            })
            .or_else(from_file)
    }
}
