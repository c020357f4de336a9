//! A table of the file. Its valid keys are those that its reader asks for, so there is no list of keys to keep in step.

use std::cell::RefCell;

use super::errors::quoted;
use super::value::{KeyValue, Value, closest};
use crate::tls::{KeyPair, LoadError};

/// When dropped, it reports each key that was not asked for. So a reader asks for all its keys, whatever it finds.
pub(crate) struct Table<'a> {
    /// The table as a whole, for errors that concern no single key.
    pub at: Value<'a>,
    entries: Vec<KeyValue<'a>>,
    declared: RefCell<Vec<&'static str>>,
}

/// A table that may be left out. Then none of its keys is set.
#[derive(Default)]
pub(crate) struct OptionalTable<'a>(pub Option<Table<'a>>);

impl<'a> Table<'a> {
    pub(crate) fn open(value: &Value<'a>) -> Option<Self> {
        let entries = value.entries()?;
        for entry in &entries {
            if let Some(key) = entry.name_at.correction() {
                entry.name_at.error(format!("unknown key {}", quoted(entry.name)), format!("did you mean {key}?"));
            }
        }
        Some(Self { at: value.clone(), entries, declared: RefCell::default() })
    }

    /// Declares `key`, and returns its value. A misspelling of it counts, so that its value is checked in the same run.
    pub(crate) fn get(&self, key: &'static str) -> Option<&Value<'a>> {
        if !self.declared.borrow().contains(&key) {
            self.declared.borrow_mut().push(key);
        }
        let misspelt = || self.entries.iter().find(|entry| entry.name_at.correction() == Some(key));
        self.entries.iter().find(|entry| entry.name == key).or_else(misspelt).map(|entry| &entry.value)
    }

    pub(crate) fn has(&self, key: &'static str) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn require(&self, key: &'static str, example: &str) -> Option<&Value<'a>> {
        self.get(key).or_else(|| self.at.fail(format!("{key} is missing"), format!("add {key} = {example}")))
    }

    pub(crate) fn optional_table(&self, key: &'static str) -> OptionalTable<'a> {
        OptionalTable(self.get(key).and_then(Self::open))
    }

    /// From the keys `cert` and `key`.
    pub(crate) fn key_pair(&self) -> Option<KeyPair> {
        let (cert, key) = (self.require("cert", "\"FILE.crt\""), self.require("key", "\"FILE.key\""));
        let (cert_path, key_path) = (cert.and_then(Value::input_path), key.and_then(Value::input_path));
        let (cert, key, cert_path, key_path) = (cert?, key?, cert_path?, key_path?);
        match KeyPair::load(&cert_path, &key_path) {
            Ok(key_pair) => Some(key_pair),
            Err(error) if error.file.as_ref() == Some(&cert_path) => {
                if let Err(error) = crate::disk::read(&key_path, 0) {
                    key.unloadable::<()>(&LoadError::unreadable(&key_path, &error));
                }
                cert.unloadable(&error)
            }
            Err(error) => key.unloadable(&error),
        }
    }
}

impl Drop for Table<'_> {
    fn drop(&mut self) {
        let declared = self.declared.get_mut();
        for KeyValue { name, name_at, .. } in self.entries.iter().filter(|entry| !declared.contains(&entry.name)) {
            match closest(name, declared.iter().copied()) {
                // The file is then read again, and `open` reports it.
                Some(key) => name_at.correct_to(key),
                None => name_at.error(
                    format!("unknown key {}", quoted(name)),
                    format!("remove it, or move it to its own table; the keys here are {}", declared.join(", ")),
                ),
            }
        }
    }
}

impl<'a> OptionalTable<'a> {
    pub(crate) fn get(&self, key: &'static str) -> Option<&Value<'a>> {
        self.0.as_ref()?.get(key)
    }
}
