//! Certificates and keys from files: PEM in any order, layout and text encoding, or DER.

use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use asn1::{ObjectIdentifier, SimpleAsn1Readable, Tlv};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pem::PemError;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::schema::parse_first;
use super::x509::Certificate;
use crate::text;

/// Many times the size of every public CA together.
const MAX_FILE_BYTES: usize = 4 << 20;
const BEGIN: &str = "-----BEGIN ";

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
            ErrorKind::InvalidData => "save it as UTF-8, or name the right file",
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

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, LoadError> {
    text::read_limited(path, MAX_FILE_BYTES).map_err(|error| LoadError::unreadable(path, &error))
}

/// Every certificate in the file: at least one, and each well formed.
pub(crate) fn certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>, LoadError> {
    certificates_or_errors(bytes)?.into_iter().collect()
}

/// Each certificate in a file that has at least one, or why it cannot be parsed.
pub(crate) fn certificates_or_errors(
    bytes: &[u8],
) -> Result<Vec<Result<CertificateDer<'static>, LoadError>>, LoadError> {
    let blocks = blocks(bytes)?;
    let checked = |(block, number): (&PemBlock, usize)| match Certificate::parse(&block.der) {
        Ok(_) => Ok(CertificateDer::from(block.der.clone())),
        Err(why) => Err(LoadError::new(
            format!("holds a certificate (number {number}) that {why}"),
            "issue it again, or remove it",
        )),
    };
    let found: Vec<_> =
        blocks.iter().filter(|block| block.kind == PemKind::Certificate).zip(1..).map(checked).collect();
    if found.is_empty() { Err(wrong_content("certificate", &blocks, bytes)) } else { Ok(found) }
}

/// Each certificate in a PEM file, not parsed. `None` stands for a damaged block.
pub(crate) fn unchecked_certificates(text: &str) -> Vec<Option<CertificateDer<'static>>> {
    let certificate = |block: Result<PemBlock, LoadError>| match block {
        Ok(PemBlock { kind: PemKind::Certificate, der }) => Some(Some(der.into())),
        Ok(_) => None,
        Err(_) => Some(None),
    };
    pem_blocks(text).filter_map(certificate).collect()
}

/// Every revocation list in the file: at least one, not parsed.
pub(crate) fn revocation_lists(bytes: &[u8]) -> Result<Vec<Vec<u8>>, LoadError> {
    let blocks = blocks(bytes)?;
    // In DER a list begins as a certificate does.
    let is_list = |block: &&PemBlock| {
        block.kind == PemKind::Crl || block.kind == PemKind::Certificate && Certificate::parse(&block.der).is_err()
    };
    let found: Vec<_> = blocks.iter().filter(is_list).map(|block| block.der.clone()).collect();
    let fix = "name a list that `openssl ca -gencrl` made, in PEM or DER".into();
    if found.is_empty() {
        Err(LoadError { fix, ..wrong_content("revocation list", &blocks, bytes) })
    } else {
        Ok(found)
    }
}

/// The first private key in the file.
pub(crate) fn private_key(bytes: &[u8]) -> Result<PrivateKeyDer<'static>, LoadError> {
    let blocks = blocks(bytes)?;
    match blocks.iter().find(|block| matches!(block.kind, PemKind::Key | PemKind::EncryptedKey)) {
        // The content tells PKCS#1, PKCS#8 and SEC1 apart, so a wrong label does no harm.
        Some(PemBlock { kind: PemKind::Key, der }) => PrivateKeyDer::try_from(der.clone())
            .map_err(|_| LoadError::new("holds a damaged private key", "copy the key again")),
        Some(_) => Err(LoadError::new(
            "holds an encrypted private key",
            "decrypt it with `openssl pkey -in KEY -out NEW`, and protect the new file with its permissions",
        )),
        None => Err(wrong_content("private key", &blocks, bytes)),
    }
}

struct PemBlock {
    kind: PemKind,
    der: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PemKind {
    Certificate,
    Key,
    EncryptedKey,
    Crl,
    Request,
    PublicKey,
    Pkcs7,
    Pkcs12,
    OpenSshKey,
    Other,
}

fn blocks(bytes: &[u8]) -> Result<Vec<PemBlock>, LoadError> {
    if let Some(blocks) = der_blocks(bytes) {
        return Ok(blocks);
    }
    let neither =
        |error| LoadError::new(format!("is neither DER nor PEM: {error}"), "copy it again, or save it as UTF-8");
    pem_blocks(&text::decode(bytes).map_err(neither)?).collect()
}

/// `None` if the file is not DER.
fn der_blocks(mut bytes: &[u8]) -> Option<Vec<PemBlock>> {
    let mut blocks = Vec::new();
    while !bytes.is_empty() {
        let (element, rest) = asn1::strip_tlv(bytes).ok()?;
        blocks.push(PemBlock { kind: kind_of_der(element)?, der: element.full_data().to_vec() });
        bytes = rest;
    }
    Some(blocks)
}

/// DER has no label, but each format is a SEQUENCE whose first field tells it from the others.
fn kind_of_der(element: Tlv<'_>) -> Option<PemKind> {
    const PKCS12_VERSION: u8 = 3;
    /// The password-based schemes of PKCS#5 and PKCS#12.
    const ENCRYPTION_OIDS: [&str; 2] = ["1.2.840.113549.1.5.", "1.2.840.113549.1.12."];

    element.parse::<asn1::Sequence<'_>>().ok()?;
    let first: Tlv<'_> = parse_first(element.data())?;
    Some(match first.tag() {
        <u8 as SimpleAsn1Readable>::TAG if first.data() == [PKCS12_VERSION] => PemKind::Pkcs12,
        <u8 as SimpleAsn1Readable>::TAG => PemKind::Key,
        ObjectIdentifier::TAG => PemKind::Pkcs7,
        asn1::Sequence::TAG => match parse_first::<ObjectIdentifier>(first.data()).map(|oid| oid.to_string()) {
            Some(oid) if ENCRYPTION_OIDS.iter().any(|prefix| oid.starts_with(prefix)) => PemKind::EncryptedKey,
            Some(_) => PemKind::PublicKey,
            None => PemKind::Certificate,
        },
        _ => return None,
    })
}

/// Cuts the text at each `BEGIN`, because `pem::parse_many` would trust a block that is commented out, and silently
/// drop one that is cut short.
fn pem_blocks(text: &str) -> impl Iterator<Item = Result<PemBlock, LoadError>> {
    let mut pieces = text.split(BEGIN);
    let mut previous = pieces.next().unwrap_or_default();
    let (mut line, mut after_block) = (1, false);
    pieces.filter_map(move |piece| {
        line += previous.matches('\n').count();
        // Indentation, a joined file's BOM and the previous block's END line do not make a comment.
        let line_start = previous.rsplit(['\n', '\r']).next().unwrap_or_default();
        let line_start = line_start.trim_end_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        after_block = line_start.is_empty() || (after_block && ends_with_end_line(line_start));
        previous = piece;
        after_block.then(|| pem_block(piece, line))
    })
}

fn ends_with_end_line(text: &str) -> bool {
    text.split_once("-----END ")
        .and_then(|(_, label)| label.split_once("-----"))
        .is_some_and(|(_, rest)| rest.is_empty())
}

/// `piece` is what follows `BEGIN`.
fn pem_block(piece: &str, line: usize) -> Result<PemBlock, LoadError> {
    let kind = kind_of_pem(piece);
    // On one line, a block has no empty line that `pem` could take for the end of its headers.
    let problem = match pem::parse(format!("{BEGIN}{}", piece.replace('\n', " "))) {
        Ok(block) => return Ok(PemBlock { kind, der: block.into_contents() }),
        Err(PemError::InvalidData(_)) if matches!(kind, PemKind::Certificate | PemKind::Key) => "is not valid base64",
        Err(PemError::InvalidData(_)) => return Ok(PemBlock { kind, der: Vec::new() }),
        Err(_) => "has no end",
    };
    Err(LoadError::new(format!("has a PEM block at line {line} that {problem}"), "copy the whole file again"))
}

fn kind_of_pem(piece: &str) -> PemKind {
    let mut parts = piece.split("-----");
    let (label, body) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    match label {
        "CERTIFICATE" => PemKind::Certificate,
        "OPENSSH PRIVATE KEY" => PemKind::OpenSshKey,
        "X509 CRL" => PemKind::Crl,
        "PKCS7" => PemKind::Pkcs7,
        "ENCRYPTED PRIVATE KEY" => PemKind::EncryptedKey,
        _ if label.ends_with("PRIVATE KEY") && body.contains(",ENCRYPTED") => PemKind::EncryptedKey,
        _ if label.ends_with("PRIVATE KEY") => PemKind::Key,
        _ if label.ends_with("PUBLIC KEY") => PemKind::PublicKey,
        _ if label.ends_with("CERTIFICATE REQUEST") => PemKind::Request,
        _ => PemKind::Other,
    }
}

fn base64(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text.split_whitespace().collect::<String>()).ok()
}

/// Says what the file holds in place of what was wanted.
fn wrong_content(wanted: &str, blocks: &[PemBlock], bytes: &[u8]) -> LoadError {
    let (found, fix) = match blocks.iter().map(|block| block.kind).find(|&kind| kind != PemKind::Other) {
        Some(PemKind::Certificate) => ("a certificate", "name the key's file; cert and key may be swapped"),
        Some(PemKind::Key | PemKind::EncryptedKey) => {
            ("a private key", "name the certificate's file; cert and key may be swapped")
        }
        Some(PemKind::Crl) => ("a revocation list", "name the right file"),
        Some(PemKind::Request) => ("a certificate request", "have a CA sign it, and name the result"),
        Some(PemKind::PublicKey) => ("a public key", "name the right file"),
        Some(PemKind::Pkcs7) => ("a PKCS#7 bundle", "convert it with `openssl pkcs7 -print_certs -in FILE`"),
        Some(PemKind::Pkcs12) => ("a PKCS#12 archive", "convert it with `openssl pkcs12 -nodes -in FILE`"),
        Some(PemKind::OpenSshKey) => ("an SSH key", "name the key that the certificate was issued for"),
        _ if bytes.trim_ascii().is_empty() => return LoadError::new("is empty", format!("put the {wanted} in it")),
        _ if base64(&text::decode(bytes).unwrap_or_default())
            .is_some_and(|inner| inner.starts_with(BEGIN.as_bytes())) =>
        {
            ("PEM wrapped in base64, as in a kubeconfig or a Secret", "unwrap it with `base64 -d`")
        }
        _ => return LoadError::new(format!("holds no {wanted}"), "name a PEM file, with a -----BEGIN line, or DER"),
    };
    LoadError::new(format!("holds no {wanted}, but {found}"), fix)
}
