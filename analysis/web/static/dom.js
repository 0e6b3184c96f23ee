// Builds elements. The scripts are not modules, which browsers refuse to load from the file system.
"use strict";

/** Children that are strings become text, never markup. Those that are false or null are left out. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== false && child != null));
  return made;
}

function byId(id) {
  return document.getElementById(id);
}

function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Runs one of the page's own files, and gives its element. */
function loadScript(name, hasWorked = () => true) {
  const path = `${SETTINGS.files}/${name}.js`,
    cure = SETTINGS.live ? "Is rollbook serve still running?" : "Copy the report's whole folder again.";
  return new Promise((resolve, reject) => {
    const script = element("script", { src: `${path}?${SETTINGS.stamp}` });
    script.onload = script.onerror = ({ type }) => {
      script.remove();
      if (type === "load" && hasWorked(script)) return resolve(script);
      source.hasFailed = true;
      reject(new Error(`${path} is missing or damaged. ${cure}`));
    };
    document.head.append(script);
  });
}

/** A long name, with places to wrap after its separators, so that it does not wrap inside a number. */
function wrappable(name) {
  return name.split(/(?<=[/_])/).flatMap((part) => [part, element("wbr")]);
}

/** rollbook's messages start in lower case. */
function capitalised(message) {
  return message.charAt(0).toUpperCase() + message.slice(1);
}

function notice(...children) {
  return element("p", { className: "notice" }, ...children);
}

/** Shows an error in a box, or hides the box if there is none. A request that the page gave up is no error. */
function showError(box, error) {
  if (error?.name === "AbortError") return;
  box.hidden = !error;
  box.replaceChildren(error ? capitalised(error.message) : "", ...(error?.command ? [" ", error.command] : []));
}

function complain(error) {
  showError(byId("problem"), error);
}

/** Names an element as a row, a point or the like, so that the focus can find it again once it is redrawn. */
function asItem(made, ...key) {
  made.dataset.item = JSON.stringify(key);
  return made;
}

/** Gives a function that returns the keyboard's focus to where it is now, or to the same place in the same item. */
function focusMemory() {
  const stops = (item) => (item ? [item, ...item.querySelectorAll("a, button, input, select, summary")] : []);
  const focused = document.activeElement,
    item = focused.closest("[data-item]"),
    at = stops(item).indexOf(focused);
  return () => {
    if (focused.isConnected) return focused.focus({ preventScroll: true });
    const again = [...document.querySelectorAll("[data-item]")].find((one) => one.dataset.item === item?.dataset.item);
    stops(again)[at]?.focus({ preventScroll: true });
  };
}

function replaceKeepingFocus(parent, children) {
  const refocus = parent.contains(document.activeElement) && focusMemory();
  parent.replaceChildren(...children);
  if (refocus) refocus();
}

/** Gives a picker its options, each a label and a value, and its choice. A list that is open is not disturbed. */
function offer(picker, options, chosen) {
  const listed = JSON.stringify(options);
  if (listed !== picker.listed) picker.replaceChildren(...options.map((option) => new Option(...option)));
  picker.listed = listed;
  if (picker.value !== String(chosen)) picker.value = chosen;
}

/** Options whose labels are their values. */
function named(names) {
  return names.map((name) => [name, name]);
}

/** Puts text in a box, without moving the caret of someone who is typing it. */
function fill(box, text) {
  if (box.value !== text && !box.validity.badInput) box.value = text;
}

/** A rollbook command for one episode, quoted for a POSIX shell. */
function commandFor(name, { run, episode }, ...flags) {
  const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const words = ["rollbook", name, SETTINGS.database, "--run", run, "--episode", String(episode), ...flags];
  return element("code", { className: "command" }, words.map(quote).join(" "));
}
