//! A manifest's services.

use std::collections::BTreeMap;

use sandbank_api::{Ready, Result, Service};

use crate::document::Node;
use crate::fields::Field;

const KEYS: &[&str] = &["command", "ready", "ready_timeout", "user", "cwd", "env"];

pub fn services(field: &Field) -> Result<BTreeMap<String, Option<Service>>> {
    let entries = field.entries(|name| name.trim().to_owned())?.into_iter();
    let unless_off =
        |field: &Field| (field.flag() != Ok(false)).then(|| service(field)).transpose();
    entries.map(|(name, field)| Ok((name, unless_off(&field)?))).collect()
}

/// A table, or its command alone.
fn service(field: &Field) -> Result<Service> {
    if !matches!(field.node, Node::Table(_)) {
        return with_command(field);
    }
    let table = field.table_of(KEYS)?;
    let mut service = table.optional("command", with_command)?.unwrap_or_default();
    service.ready = table
        .optional("ready", |ready| Ready::parse(&ready.text()?).map_err(|it| ready.locate(it)))?;
    service.ready_timeout = table.optional("ready_timeout", Field::seconds)?;
    service.user = table.optional("user", Field::text)?.map(|user| user.trim().into());
    service.cwd = table.optional("cwd", Field::path)?;
    for (name, value) in table.optional("env", |env| env.entries(str::to_owned))?.iter().flatten() {
        service.env.insert(name.clone(), value.text()?);
    }
    Ok(service)
}

fn with_command(field: &Field) -> Result<Service> {
    let mut service = Service::default();
    match &field.node {
        Node::List(words) if words.is_empty() => return Err(field.fault("the list is empty")),
        Node::List(_) => {
            service.argv = field.items().iter().map(Field::text).collect::<Result<_>>()?
        }
        _ => service.command = Some(field.text()?),
    }
    Ok(service)
}
