//! Turns a variable's text into a value: strictly for Weir's own, and as leniently as Mooncake for its.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::base::error::{Result, error, printable};

/// A value of one of Mooncake's variables that could not be taken as it was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PassedOver {
    pub variable: &'static str,
    /// Says what is used instead, and the cure.
    pub sentence: String,
}

/// What becomes of text that is not a number in range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Otherwise {
    Default,
    /// As C's `atoi` has it, `60s` is 60. If that is out of range too, the default.
    LeadingDigits,
}

pub struct Source<'a> {
    pub lookup: &'a dyn Fn(&str) -> Option<String>,
    pub passed_over: RefCell<Vec<PassedOver>>,
}

pub fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// The sign and the digits that `text` starts with.
pub fn leading_digits(text: &str) -> &str {
    let rest = text.strip_prefix(['+', '-']).unwrap_or(text).trim_start_matches(|c: char| c.is_ascii_digit());
    &text[..text.len() - rest.len()]
}

pub fn within<T: FromStr + PartialOrd>(text: &str, range: &RangeInclusive<T>) -> Option<T> {
    text.parse().ok().filter(|value| range.contains(value))
}

pub fn on_or_off(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" | "auto" => Some(true),
        "off" | "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

pub fn whole_number(range: &RangeInclusive<impl Display>) -> String {
    format!("a whole number from {} to {}", range.start(), range.end())
}

impl<'a> Source<'a> {
    pub fn new(lookup: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self { lookup, passed_over: RefCell::default() }
    }

    /// As in Mooncake, any value turns such a variable on.
    pub fn is_set(&self, name: &str) -> bool {
        (self.lookup)(name).is_some()
    }

    /// An empty value counts as unset. An env file often leaves a byte-order mark, quotes or a line end on one.
    pub fn text(&self, name: &str) -> Option<String> {
        let value = (self.lookup)(name)?;
        let value = value.trim_start_matches('\u{feff}').trim();
        let unquoted = ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
        Some(unquoted.unwrap_or(value).trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The older name counts only while the newer is unset.
    pub fn spelling(&self, name: &'static str, old_name: &'static str) -> &'static str {
        if self.text(name).is_some() { name } else { old_name }
    }

    pub fn parsed<T>(
        &self,
        name: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let check = |text: String| {
            parse(&text).ok_or_else(|| error!(Invalid, "{name} is {text:?}; set it to {wanted}"))
        };
        self.text(name).map(check).transpose()
    }

    pub fn number<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: FromStr + PartialOrd + Display,
    {
        self.parsed(name, &whole_number(&range), |text| within(text, &range))
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "on or off", on_or_off)
    }

    pub fn lenient_switch(&self, name: &'static str, default: bool) -> bool {
        let parse = |text: &str| on_or_off(text).map(u8::from);
        self.lenient(name, "0 or 1", u8::from(default), parse, |_| None).map_or(default, |value| value == 1)
    }

    pub fn pass_over(&self, variable: &'static str, instead: impl Display, wanted: &str) {
        let text = self.text(variable).unwrap_or_default();
        let sentence =
            printable(&format!("{variable} is {text:?}, so Weir uses {instead}; set it to {wanted}"));
        self.passed_over.borrow_mut().push(PassedOver { variable, sentence });
    }

    /// For one of Mooncake's variables. What `parse` refuses is noted, and gives what `salvage` makes of it.
    /// `default` says what `None` stands for.
    pub fn lenient<T: Display>(
        &self,
        name: &'static str,
        wanted: &str,
        default: impl Display,
        parse: impl Fn(&str) -> Option<T>,
        salvage: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let text = self.text(name)?;
        parse(&text).or_else(|| {
            let value = salvage(&text);
            self.pass_over(name, value.as_ref().map_or(default.to_string(), T::to_string), wanted);
            value
        })
    }

    pub fn lenient_number<T>(
        &self,
        name: &'static str,
        range: RangeInclusive<T>,
        otherwise: Otherwise,
        default: impl Display,
    ) -> Option<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let salvage = |text: &str| {
            within(leading_digits(text), &range).filter(|_| otherwise == Otherwise::LeadingDigits)
        };
        self.lenient(name, &whole_number(&range), default, |text| within(text, &range), salvage)
    }

    pub fn number_or<T>(
        &self,
        name: &'static str,
        range: RangeInclusive<T>,
        otherwise: Otherwise,
        default: T,
    ) -> T
    where
        T: FromStr + PartialOrd + Display,
    {
        self.lenient_number(name, range, otherwise, &default).unwrap_or(default)
    }

    /// -1 leaves the choice to Weir.
    pub fn number_or_auto(&self, name: &'static str, highest: u8, default: impl Display) -> Option<u8> {
        self.text(name).filter(|text| text != "-1")?;
        self.lenient_number(name, 0..=highest, Otherwise::LeadingDigits, default)
    }
}
