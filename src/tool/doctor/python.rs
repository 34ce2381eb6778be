//! Whose `mooncake.engine` a Python interpreter would run.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use serde::Deserialize;

use crate::tool::finding::{Finding, Level};

const SUBJECT: &str = "python";
const PROBE: &str = include_str!("probe.py");

/// What `probe.py` prints.
#[derive(Deserialize)]
struct Answer {
    interpreter: String,
    /// The version of each wheel that is installed.
    stock: Option<String>,
    #[serde(flatten)]
    engine: Engine,
}

#[derive(Deserialize)]
#[serde(tag = "engine", rename_all = "snake_case")]
enum Engine {
    Weir {
        version: String,
        handed_over: Option<String>,
    },
    /// Mooncake's module, from a build with Weir's CMake flag, or on Weir's ADXL library.
    OnWeir,
    Stock {
        is_switched_off: bool,
    },
    Absent,
    Broken {
        why: String,
    },
}

fn ask(interpreter: &OsStr) -> Result<Answer, String> {
    let output = Command::new(interpreter).args(["-c", PROBE]).stdin(Stdio::null()).output();
    let output = output.map_err(|why| format!("cannot be started: {why}"))?;
    // Its start-up files may print too.
    let last_line = |bytes| String::from_utf8_lossy(bytes).lines().last().unwrap_or_default().to_owned();
    serde_json::from_str(&last_line(&output.stdout))
        .map_err(|_| format!("gave no answer ({}) {}", output.status, last_line(&output.stderr)))
}

/// Unless `is_named`, an interpreter that is missing or has no Mooncake draws no finding.
pub fn check(interpreter: &OsStr, is_named: bool) -> Option<Finding> {
    let Answer { interpreter, stock, engine } = match ask(interpreter) {
        Ok(answer) => answer,
        Err(why) => {
            let found = format!("{} {why}", interpreter.display());
            return is_named
                .then(|| Finding::new(Level::Fail, SUBJECT, found, "name the Python that runs the server"));
        }
    };
    let stock = stock.map_or("stock Mooncake".into(), |version| format!("stock Mooncake {version}"));
    let finding = |level, found: &str, fix: &str| {
        Finding::new(level, SUBJECT, format!("in {interpreter}, {found}"), fix)
    };
    let install =
        "install the wheel weir-transfer-engine with its pip, or name the server's Python with --python";
    Some(match engine {
        Engine::Weir { version, handed_over: None } => Finding::ok(
            SUBJECT,
            format!("in {interpreter}, mooncake.engine is Weir {version}, in place of {stock}"),
        ),
        Engine::Weir { handed_over: Some(why), .. } => {
            let found = format!("Weir hands every engine to {stock}, because {why}");
            finding(Level::Warn, &found, "unset that variable to run on Weir")
        }
        Engine::OnWeir => {
            Finding::ok(SUBJECT, format!("in {interpreter}, Mooncake's own module runs on Weir"))
        }
        Engine::Stock { is_switched_off } => finding(
            Level::Warn,
            &format!("mooncake.engine is {stock}, so its servers do not run on Weir"),
            if is_switched_off { "unset WEIR_PYTHON" } else { install },
        ),
        Engine::Absent if is_named => finding(Level::Fail, "there is no mooncake.engine", install),
        Engine::Absent => return None,
        Engine::Broken { why } => finding(
            Level::Fail,
            &format!("mooncake.engine cannot be imported: {why}"),
            "install the wheel again",
        ),
    })
}
