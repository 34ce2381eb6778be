//! Starts CUDA, and runs on each GPU the trials that an engine would.

use crate::base::settings::Settings;
use crate::memory::{Choice, Outcome, try_gpu};
use crate::tool::cuda::Driver;
use crate::tool::finding::{Finding, Level};

pub fn check() -> Vec<Finding> {
    // A bad setting has a finding of its own.
    let Ok(settings) = Settings::from_environment() else { return Vec::new() };
    let count = match Driver::start().and_then(|driver| driver.map_or(Ok(0), |driver| driver.count())) {
        Ok(0) => return vec![Finding::ok("cuda", "the driver sees no GPU")],
        Ok(count) => count,
        Err(why) => return vec![untried("cuda", &why.message)],
    };
    let on_gpu = |ordinal| {
        let name = format!("cuda:{ordinal}");
        match try_gpu(ordinal, &settings) {
            Ok(choices) => choices.iter().map(|choice| finding(&name, choice)).collect(),
            Err(why) => vec![untried(&name, why.message())],
        }
    };
    (0..count).flat_map(on_gpu).collect()
}

fn untried(subject: &str, why: &str) -> Finding {
    let fix = "check with `nvidia-smi` that the GPU works, has free memory, and admits another process";
    Finding::new(Level::Warn, subject, format!("its copies could not be tried: {why}"), fix)
}

fn finding(gpu: &str, choice: &Choice) -> Finding {
    let found = choice.to_string();
    match choice.outcome {
        Outcome::Used => Finding::ok(gpu, found),
        Outcome::Unused => {
            Finding::new(Level::Note, gpu, found, "none is needed; docs/devices.md says what it takes")
        }
        Outcome::Faulty => {
            Finding::new(Level::Warn, gpu, found, "report it, with the GPU's model and the driver's version")
        }
    }
}
