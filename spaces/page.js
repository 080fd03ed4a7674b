// The parts of the chat page that cannot wait for the server: the draft, the letter buttons and scrolling.
window.chatPage = (() => {
  const STORAGE_KEY = "tiwizi-chat";
  const END_MARGIN_PIXELS = 32;

  // What survives a reload of this tab. `unconfirmed` holds the sent messages that have no receipt yet.
  const state = { draft: "", unconfirmed: [], sessionId: "", settings: null, ...readStorage() };
  const outbox = [];
  let box, settingsSignature;
  let isComposing = false;
  let isFollowing = true;

  const findLog = () => document.querySelector("#chat [role=log]");

  // A browser may deny storage to the iframe of a Space. The page then forgets on reload.
  function readStorage() {
    try {
      return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    } catch {
      return null;
    }
  }

  function saveState(changes) {
    Object.assign(state, changes);
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    } catch {}
  }

  function recordDraft() {
    saveState({ draft: box.value });
    box.classList.toggle("has-code", box.value.includes("```"));
  }

  // A phone keyboard keeps the last word open for editing. Moving the focus commits it.
  function commitComposition() {
    if (isComposing) box.blur();
    box.focus();
  }

  // Unsent messages go before what was typed since.
  function restoreMessages(messages) {
    if (messages.length) box.value = [...messages, box.value].filter(Boolean).join("\n");
    recordDraft();
  }

  function restoreUnconfirmed() {
    restoreMessages(state.unconfirmed.splice(0));
  }

  function confirm(receipt) {
    if (!receipt || !box) return;
    document.querySelector("#refusal").textContent = receipt.refusal;
    const index = state.unconfirmed.indexOf(receipt.message);
    if (index < 0) return;
    const messages = state.unconfirmed.splice(index, 1);
    restoreMessages(receipt.refusal ? messages : []);
  }

  function connectForm(form, submit) {
    let isShiftEnter = false;
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      commitComposition();
      if (!box.value.trim()) return;
      outbox.push(box.value);
      state.unconfirmed.push(box.value);
      box.value = "";
      recordDraft();
      isFollowing = true;
      findLog()?.scrollTo({ top: findLog().scrollHeight });
      submit();
    });
    box.addEventListener("keydown", (event) => (isShiftEnter = event.key === "Enter" && event.shiftKey));
    // Unlike `keydown`, this fires for a phone's Enter key, and not for an Enter that ends a composition.
    box.addEventListener("beforeinput", (event) => {
      if (event.inputType !== "insertLineBreak" || isShiftEnter) return;
      event.preventDefault();
      form.requestSubmit();
    });
    box.addEventListener("input", recordDraft);
    box.addEventListener("compositionstart", () => (isComposing = true));
    box.addEventListener("compositionend", () => (isComposing = false));
  }

  function connectKeys(keys) {
    keys.addEventListener("click", (event) => {
      const key = event.target.closest("button");
      if (!key) return;
      const isShifted = keys.classList.contains("capitals");
      const isPressed = "shift" in key.dataset && !isShifted;
      keys.classList.toggle("capitals", isPressed);
      keys.querySelector("[data-shift]")?.setAttribute("aria-pressed", isPressed);
      if ("shift" in key.dataset) return;
      commitComposition();
      // Moving the caret starts a new undo step, so that undoing the letter keeps the word before it.
      const { selectionStart, selectionEnd } = box;
      box.setSelectionRange(0, 0);
      box.setSelectionRange(selectionStart, selectionEnd);
      const { letter } = key.dataset;
      // It is deprecated, but no other call records the change in the undo history.
      document.execCommand("insertText", false, isShifted || event.shiftKey ? letter.toUpperCase() : letter);
    });
  }

  // The log stays at its end as it grows, unless the user has scrolled up.
  function followLog(page) {
    let previousTop = 0;
    const update = (hasChanged) => {
      const log = findLog();
      if (!log?.querySelector(".typed")) return;
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < END_MARGIN_PIXELS;
      isFollowing = isAtEnd || (isFollowing && log.scrollTop >= previousTop);
      if (isFollowing && hasChanged) log.scrollTop = log.scrollHeight;
      previousTop = log.scrollTop;
    };
    page.addEventListener("scroll", () => update(false), { capture: true });
    new MutationObserver(() => update(true)).observe(page, { childList: true, subtree: true });
  }

  function mount(element, submit) {
    box = element.querySelector("textarea");
    box.value = state.draft;
    restoreUnconfirmed();
    connectForm(box.form, submit);
    connectKeys(element.querySelector("#keys"));
    followLog(element.closest("#page"));
    // The message box keeps the focus, so that a phone's keyboard stays open.
    element.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
    box.focus();
  }

  // Another model on the same address has other defaults and limits, so it does not get these settings.
  function restoreSettings(defaults, context) {
    settingsSignature = JSON.stringify([defaults, context]);
    return state.settings?.signature === settingsSignature ? state.settings.values : defaults;
  }

  function saveSettings(values) {
    if (settingsSignature) saveState({ settings: { signature: settingsSignature, values } });
  }

  return {
    mount,
    confirm,
    restoreUnconfirmed,
    restoreSettings,
    saveSettings,
    takeMessage: () => outbox.shift(),
    getSessionId: () => state.sessionId,
    saveSessionId: (sessionId) => saveState({ sessionId }),
  };
})();
