//! The settings that a new sandbox takes from its image or snapshot, and those that a snapshot keeps.

use std::collections::{BTreeMap, BTreeSet};

use sandbank_api::limits::{MAX_SERVICES, MAX_TEMPLATE_BYTES};
use sandbank_api::{
    Context, CreateSandbox, DEFAULT_USER, Error, ErrorCode, Ready, Result, Service, TakeSnapshot,
    TemplateSettings, WORKSPACE,
};

use super::credentials::{holds_placeholder, looks_like_credential};
use super::{check_environment, check_timeout};
use crate::record::Record;

const ENTRYPOINT: &str = "entrypoint";
const MAX_NAME_BYTES: usize = 64;

/// Lays a create's options over what it inherits. The variables stay the inherited ones.
pub fn settle_settings(
    mut settings: TemplateSettings,
    request: &CreateSandbox,
    has_root: bool,
) -> Result<TemplateSettings> {
    if request.no_services {
        settings.services.clear();
    }
    let (user, cwd) = (settings.user.clone(), settings.cwd.clone());
    // A template's services go on as they were set up, whoever is to work beside them.
    for service in settings.services.values_mut().filter(|it| !is_entrypoint(it)) {
        if request.user.is_some() && has_root {
            service.user.get_or_insert(user.clone().unwrap_or(DEFAULT_USER.into()));
        }
        if request.cwd.is_some() {
            let start = cwd.clone().unwrap_or(WORKSPACE.into());
            service.cwd = Some(service.cwd.take().unwrap_or(".".into()).starting_at(Some(&start)));
        }
    }
    if request.entrypoint {
        settings.services.entry(ENTRYPOINT.into()).or_default();
    }
    for (name, service) in &request.services {
        match service {
            Some(service) => settings.services.insert(name.clone(), service.clone()),
            None => settings.services.remove(name),
        };
    }
    for (name, service) in settings.services.iter_mut().filter(|(_, it)| is_entrypoint(it)) {
        // To Docker, an entrypoint of one empty word is none.
        let entrypoint = settings.entrypoint.iter().filter(|words| **words != [""]);
        service.argv = entrypoint.chain(&settings.cmd).flatten().cloned().collect();
        if service.argv.is_empty() {
            return Err(Error::invalid(format!(
                "the service {name:?} has no command, and the image has no ENTRYPOINT or CMD"
            )));
        }
        // As Docker would run it.
        if has_root {
            service.user.get_or_insert(user.clone().unwrap_or("root".into()));
        }
        service.cwd.get_or_insert(cwd.clone().unwrap_or("/".into()));
    }
    request.cwd.iter().try_for_each(|cwd| cwd.check()).during("cwd")?;
    let asked = request.cwd.clone().map(|asked| asked.starting_at(cwd.as_ref()).absolute());
    (settings.user, settings.cwd) = (request.user.clone().or(user), asked.or(cwd));
    settings.sudo = request.sudo.or(settings.sudo).filter(|allowed| !allowed);
    settings.withheld.clear();
    check_settings(&settings).map(|()| settings)
}

fn is_entrypoint(service: &Service) -> bool {
    service.command.is_none() && service.argv.is_empty()
}

pub fn check_settings(settings: &TemplateSettings) -> Result<()> {
    check_environment(&settings.env)?;
    if let Some(cwd) = &settings.cwd {
        cwd.check().during("cwd")?;
        if !cwd.is_absolute() {
            return Err(Error::invalid(format!("a template's cwd must be absolute, not {cwd}")));
        }
    }
    if settings.services.len() > MAX_SERVICES {
        let message = format!("a sandbox can have {MAX_SERVICES} services");
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    for (name, service) in &settings.services {
        check_service(name, service).during(format_args!("the service {name:?}"))?;
    }
    if size_of_json(settings) > MAX_TEMPLATE_BYTES {
        let message = format!(
            "a template's variables and services take more than {} MiB",
            MAX_TEMPLATE_BYTES >> 20
        );
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

fn size_of_json(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

fn check_service(name: &str, service: &Service) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !is_plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Err(Error::invalid(format!(
            "a name is 1 to {MAX_NAME_BYTES} letters, digits, dots, hyphens and underscores"
        )));
    }
    let fault = match (&service.command, &service.ready) {
        (Some(_), _) if !service.argv.is_empty() => Some("give command or argv, not both"),
        (Some(command), _) if command.trim().is_empty() => Some("its command is empty"),
        (_, Some(Ready::Port(0))) => Some("a port is from 1 to 65535"),
        (_, Some(Ready::Command(check))) if check.trim().is_empty() => Some("ready is empty"),
        _ => None,
    };
    fault.map_or(Ok(()), |fault| Err(Error::invalid(fault)))?;
    check_timeout(service.ready_timeout).during("ready_timeout")?;
    service.cwd.iter().try_for_each(|cwd| cwd.check())?;
    check_environment(&service.env)
}

/// A snapshot is shared more freely than a sandbox. So the sandbox's own variables go only into a
/// named one, and no credential goes into any unless it was inherited or is asked for.
pub fn settings_to_keep(record: &Record, request: &TakeSnapshot) -> TemplateSettings {
    let mut kept = request.settings.clone().unwrap_or_else(|| own_settings(record, request));
    let all = kept.services.values_mut().map(|service| &mut service.env).chain([&mut kept.env]);
    all.for_each(|env| env.retain(|_, value| !holds_placeholder(value)));
    kept
}

fn own_settings(record: &Record, request: &TakeSnapshot) -> TemplateSettings {
    let (mut kept, mut withheld) = (record.settings.clone(), BTreeSet::new());
    // Half of the limit, since a new sandbox adds its image's variables and its own services.
    let mut room = (MAX_TEMPLATE_BYTES / 2).saturating_sub(size_of_json(&kept));
    let mut screen = |own: &mut BTreeMap<String, String>,
                      inherited: Option<&BTreeMap<String, String>>| {
        own.retain(|name, value| {
            if inherited.is_some_and(|inherited| inherited.get(name) == Some(&*value)) {
                return true;
            }
            let is_safe = request.keep_env.contains(name) || !looks_like_credential(name, value);
            let left = room.checked_sub(size_of_json(&(name, &*value))).filter(|_| is_safe);
            room = left.unwrap_or(room);
            withheld.extend(left.is_none().then(|| name.clone()));
            left.is_some()
        });
    };
    kept.env.retain(|name, _| name == "PATH" || record.env.contains_key(name));
    let mut own = record.env.clone();
    own.retain(|name, _| request.name.is_some() || request.keep_env.contains(name));
    screen(&mut own, Some(&kept.env));
    kept.env.extend(own);
    let inherited = record.base.as_ref().map(|base| &base.info.settings.services);
    for (name, service) in &mut kept.services {
        screen(&mut service.env, inherited.and_then(|all| all.get(name)).map(|it| &it.env));
    }
    TemplateSettings { withheld: withheld.into_iter().collect(), ..kept }
}
