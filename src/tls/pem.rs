//! Certificates and keys out of files as people have them: PEM in any order and encoding, or DER.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::der::{self, Reader};
use super::x509::Certificate;
use crate::text;

/// Many times the size of every public CA together.
const MAX_FILE: usize = 4 << 20;
const BEGIN: &str = "-----BEGIN ";
const DASHES: &str = "-----";

/// Why a file gave no certificate or key. It never holds any of the file's content.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct LoadError {
    pub file: Option<PathBuf>,
    pub problem: String,
    pub fix: String,
}

impl LoadError {
    pub(super) fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { file: None, problem: problem.into(), fix: fix.into() }
    }

    pub fn unreadable(path: &Path, error: &std::io::Error) -> Self {
        let fix = match error.kind() {
            ErrorKind::NotFound => "correct the path",
            ErrorKind::PermissionDenied => "let the user that runs apilb read it",
            _ => "name the right file",
        };
        Self::new(format!("cannot be read: {error}"), fix).in_file(Some(path))
    }

    pub(super) fn in_file(self, file: Option<&Path>) -> Self {
        Self { file: file.map(Path::to_owned), ..self }
    }

    /// The error without its fix.
    pub fn cause(&self) -> String {
        let file = self.file.as_ref().map_or("the data".into(), |file| text::printable(&file.to_string_lossy(), 500));
        format!("{file} {}", self.problem)
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; fix: {}", self.cause(), self.fix)
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>, LoadError> {
    text::read_limited(path, MAX_FILE).map_err(|error| LoadError::unreadable(path, &error))
}

/// Every certificate in the file: at least one, and each well formed.
pub fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, LoadError> {
    let blocks = blocks(bytes)?;
    let mut found = Vec::new();
    for block in blocks.iter().filter(|block| block.kind == Kind::Certificate) {
        if let Err(why) = Certificate::parse(&block.der) {
            let problem = format!("holds a certificate (number {}) that {why}", found.len() + 1);
            return Err(LoadError::new(problem, "issue it again, or remove it: Kubernetes refuses it too"));
        }
        found.push(CertificateDer::from(block.der.clone()));
    }
    if found.is_empty() { Err(lacks("certificate", &blocks, bytes)) } else { Ok(found) }
}

/// The first private key in the file.
pub fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, LoadError> {
    let blocks = blocks(bytes)?;
    match blocks.iter().find(|block| matches!(block.kind, Kind::Key | Kind::EncryptedKey)) {
        // The content tells PKCS#1, PKCS#8 and SEC1 apart, so a wrong label does no harm.
        Some(Block { kind: Kind::Key, der }) => PrivateKeyDer::try_from(der.clone())
            .map_err(|_| LoadError::new("holds a damaged private key", "copy the key again")),
        Some(_) => Err(LoadError::new(
            "holds an encrypted private key",
            "decrypt it with `openssl pkey -in KEY -out NEW`, and protect the new file with its permissions",
        )),
        None => Err(lacks("private key", &blocks, bytes)),
    }
}

struct Block {
    kind: Kind,
    der: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Certificate,
    Key,
    EncryptedKey,
    Request,
    PublicKey,
    Pkcs7,
    Pkcs12,
    OpenSshKey,
    Other,
}

fn blocks(bytes: &[u8]) -> Result<Vec<Block>, LoadError> {
    der_blocks(bytes).map_or_else(|| pem_blocks(&text::decode(bytes)), Ok)
}

fn der_blocks(bytes: &[u8]) -> Option<Vec<Block>> {
    let mut input = Reader(bytes);
    let mut blocks = Vec::new();
    while !input.is_empty() {
        let der = input.whole(der::SEQUENCE)?;
        let kind = match Reader(der).sequence()?.any()? {
            (der::INTEGER, [3]) => Kind::Pkcs12,
            (der::INTEGER, _) => Kind::Key,
            (der::SEQUENCE, [der::OID, _, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 5 | 12, ..]) => Kind::EncryptedKey,
            (der::SEQUENCE, [der::OID, ..]) => Kind::PublicKey,
            (der::SEQUENCE, _) => Kind::Certificate,
            (der::OID, _) => Kind::Pkcs7,
            _ => return None,
        };
        blocks.push(Block { kind, der: der.to_vec() });
    }
    Some(blocks)
}

fn pem_blocks(text: &str) -> Result<Vec<Block>, LoadError> {
    let mut blocks = Vec::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(BEGIN) {
        let damaged = |what: &str| {
            let line = text[..text.len() - after.len()].matches('\n').count() + 1;
            LoadError::new(format!("has a PEM block at line {line} that {what}"), "copy the whole file again")
        };
        // A block that is commented out must not be trusted. Indentation and a joined file's BOM are no comment.
        let lead = before.rsplit(['\n', '\r']).next().unwrap_or_default();
        if !lead.chars().all(|c| c.is_whitespace() || c == '\u{feff}') {
            rest = after;
            continue;
        }
        let (label, after_label) = after.split_once(DASHES).ok_or_else(|| damaged("has no end"))?;
        let end = after_label.split_once(&format!("-----END {label}{DASHES}"));
        let (body, after_end) = end.filter(|(body, _)| !body.contains(BEGIN)).ok_or_else(|| damaged("has no end"))?;
        rest = after_end;

        let kind = kind_of(label, body);
        let der = match kind {
            Kind::Certificate | Kind::Key => base64(body).ok_or_else(|| damaged("is not valid base64"))?,
            _ => Vec::new(),
        };
        blocks.push(Block { kind, der });
    }
    Ok(blocks)
}

fn kind_of(label: &str, body: &str) -> Kind {
    match label {
        "CERTIFICATE" => Kind::Certificate,
        "OPENSSH PRIVATE KEY" => Kind::OpenSshKey,
        "PKCS7" => Kind::Pkcs7,
        "ENCRYPTED PRIVATE KEY" => Kind::EncryptedKey,
        _ if label.ends_with("PRIVATE KEY") && body.contains(",ENCRYPTED") => Kind::EncryptedKey,
        _ if label.ends_with("PRIVATE KEY") => Kind::Key,
        _ if label.ends_with("PUBLIC KEY") => Kind::PublicKey,
        _ if label.ends_with("CERTIFICATE REQUEST") => Kind::Request,
        _ => Kind::Other,
    }
}

fn base64(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text.split_whitespace().collect::<String>()).ok()
}

/// Says what the file holds in place of what was wanted.
fn lacks(wanted: &str, blocks: &[Block], bytes: &[u8]) -> LoadError {
    let (found, fix) = match blocks.iter().map(|block| block.kind).find(|&kind| kind != Kind::Other) {
        Some(Kind::Certificate) => ("a certificate", "name the key's file; cert and key may be swapped"),
        Some(Kind::Key | Kind::EncryptedKey) => {
            ("a private key", "name the certificate's file; cert and key may be swapped")
        }
        Some(Kind::Request) => ("a certificate request", "have a CA sign it, and name the result"),
        Some(Kind::PublicKey) => ("a public key", "name the right file"),
        Some(Kind::Pkcs7) => ("a PKCS#7 bundle", "convert it with `openssl pkcs7 -print_certs -in FILE`"),
        Some(Kind::Pkcs12) => ("a PKCS#12 archive", "convert it with `openssl pkcs12 -nodes -in FILE`"),
        Some(Kind::OpenSshKey) => ("an SSH key", "name the key that the certificate was issued for"),
        _ if bytes.trim_ascii().is_empty() => return LoadError::new("is empty", format!("put the {wanted} in it")),
        _ if base64(&text::decode(bytes)).is_some_and(|inner| inner.starts_with(BEGIN.as_bytes())) => {
            ("PEM wrapped in base64, as in a kubeconfig or a Secret", "unwrap it with `base64 -d`")
        }
        _ => return LoadError::new(format!("holds no {wanted}"), "name a PEM file, with a -----BEGIN line, or DER"),
    };
    LoadError::new(format!("holds no {wanted}, but {found}"), fix)
}
