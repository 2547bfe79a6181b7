//! A reply's XML as a tree. Unlike serde's view of it, this keeps names' spaces and any tag.

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::Event;
use sandbank_api::Result;

use crate::request::garbled;

const MAX_DEPTH: usize = 16;

#[derive(Default)]
pub struct Element {
    pub name: String,
    pub text: String,
    /// Azure's sign that the text is percent-encoded.
    pub is_encoded: bool,
    pub children: Vec<Element>,
}

impl Element {
    /// Fails unless `body` is a whole document whose top is `name`.
    pub fn parse(body: &[u8], name: &str) -> Result<Self> {
        top(body).filter(|top| top.name == name).ok_or_else(|| garbled(name))
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Self> {
        self.children.iter().filter(move |child| child.name == name)
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().find(|child| child.name == name)
    }

    /// A child's text, unless it is empty.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.child(name).map(|child| &*child.text).filter(|text| !text.is_empty())
    }

    pub fn needed<T: std::str::FromStr>(&self, name: &str) -> Result<T> {
        self.get(name).and_then(|text| text.parse().ok()).ok_or_else(|| garbled(name))
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.children.iter().map(|child| (&*child.name, &*child.text))
    }
}

fn top(body: &[u8]) -> Option<Element> {
    let mut reader = Reader::from_reader(body);
    reader.config_mut().expand_empty_elements = true;
    let mut open = vec![Element::default()];
    loop {
        match reader.read_event().ok()? {
            Event::Start(_) if open.len() > MAX_DEPTH => return None,
            Event::Start(tag) => open.push(Element {
                name: str::from_utf8(tag.local_name().as_ref()).ok()?.to_owned(),
                is_encoded: tag
                    .try_get_attribute("Encoded")
                    .ok()?
                    .is_some_and(|is| *is.value == *b"true"),
                ..Element::default()
            }),
            Event::Text(text) => open.last_mut()?.text += str::from_utf8(&text).ok()?,
            Event::CData(text) => open.last_mut()?.text += str::from_utf8(&text).ok()?,
            Event::GeneralRef(name) => {
                let reference = format!("&{};", str::from_utf8(&name).ok()?);
                open.last_mut()?.text += &unescape(&reference).ok()?;
            }
            Event::End(_) => {
                let element = open.pop()?;
                if open.len() == 1 {
                    return Some(element);
                }
                open.last_mut()?.children.push(element);
            }
            Event::Eof => return None,
            _ => {}
        }
    }
}
