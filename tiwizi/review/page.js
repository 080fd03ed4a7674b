// The review page's controls. `server` has the methods of `Review` in page.py, which return HTML.
function mountReview(root, server) {
  const SHORTCUTS = { KeyK: "keep", KeyD: "drop", KeyE: "open-editor", KeyU: "reset" };
  const [form, list, letters] = ["#query", "#list", "#letters"].map((selector) => root.querySelector(selector));
  const getView = () => form.elements.view.value;
  const getIndex = (card) => Number(card.dataset.index);
  const getBookIndex = () => Number(form.elements.document_index.value);
  // Requests run one at a time, so that decisions are saved and shown in the order in which they were made.
  let lastRequest = Promise.resolve();

  async function callServer(method, parameters) {
    const response = await server[method](parameters).catch(() => null);
    const error = response ? response.error : "The review is not running: start it again, then reload.";
    root.querySelector("#error").textContent = error ? `Failed: ${error}` : "";
    if (response?.progress) root.querySelector("#progress").innerHTML = response.progress;
    return error ? null : response;
  }

  function enqueue(method, parameters, onResponse) {
    lastRequest = lastRequest.then(async () => {
      const response = await callServer(method, parameters);
      if (response) onResponse(response);
    });
  }

  const confirmDiscard = () => !list.querySelector(".editing") || confirm("Discard the unsaved edit?");

  // `findCard` chooses the card that gets the focus afterwards.
  function loadList({ offset = null, findCard = null } = {}) {
    const { document_index, show_all, ...fields } = Object.fromEntries(new FormData(form));
    for (const section of form.querySelectorAll("[data-views]")) {
      section.hidden = !section.dataset.views.split(" ").includes(fields.view);
    }
    const showList = ({ html }) => {
      if (list.contains(letters)) root.append(letters);
      list.innerHTML = html;
      list.ariaBusy = false;
      if (findCard) focusCard(findCard());
    };
    list.ariaBusy = true;
    if (fields.view !== "fonts") {
      const query = Object.fromEntries(Object.entries(fields).filter(([, value]) => value));
      enqueue("list_rows", { query: { ...query, offset } }, showList);
    } else if (document_index) {
      enqueue("list_glyphs", { document_index: getBookIndex(), show_all: Boolean(show_all) }, showList);
    } else {
      showList({ html: "" });
    }
  }

  const findPendingCard = () => list.querySelector("article:has([data-pending])") ?? list.querySelector("article");

  function focusCard(card) {
    card?.focus({ preventScroll: true });
    card?.scrollIntoView({ block: "nearest" });
  }

  function focusNextCard(card) {
    if (card.nextElementSibling) return focusCard(card.nextElementSibling);
    list.querySelector("#next")?.click();
  }

  function updateCard(card, { html }) {
    const hadFocus = card.contains(document.activeElement);
    if (card.contains(letters)) root.append(letters);
    // The page image stays, so that it is not loaded again.
    const template = document.createElement("template");
    template.innerHTML = html;
    card.querySelector(".card").replaceWith(template.content.querySelector(".card"));
    if (hadFocus) card.focus({ preventScroll: true });
  }

  function selectCard(card) {
    list.querySelector(".current")?.classList.remove("current");
    card.classList.add("current");
    if (card.querySelector("figcaption span:empty")) turnPage(card, 0);
  }

  // It bypasses the queue, so that rendering a page delays no decision.
  async function turnPage(card, step) {
    const [figure, caption] = ["figure", "figcaption span"].map((selector) => card.querySelector(selector));
    const page = Math.max(1, Number(figure.dataset.page) + step);
    caption.textContent = "…";
    const response = await server.get_page_image({ index: getIndex(card), page }).catch(() => null);
    caption.textContent = response?.url ? `Page ${page}` : (response?.error ?? "No image");
    if (!response?.url) return;
    figure.dataset.page = page;
    figure.querySelector("img").src = response.url;
  }

  function openEditor(card) {
    for (const text of card.querySelectorAll(".text")) {
      const box = document.createElement("textarea");
      const { text: value, label: ariaLabel, direction: dir } = text.dataset;
      // Each line then takes the direction of its first letter, so that fenced code reads left to right.
      if (value.includes("```")) box.style.unicodeBidi = "plaintext";
      text.after(Object.assign(box, { value, ariaLabel, dir, lang: text.lang, spellcheck: false }));
    }
    card.querySelector(".card").classList.add("editing");
    card.querySelector("textarea").focus();
  }

  function closeEditor(card) {
    card.querySelectorAll("textarea").forEach((box) => box.remove());
    card.querySelector(".card").classList.remove("editing");
    card.focus();
  }

  function chooseLetter(card, letter) {
    const parameters = { document_index: getBookIndex(), index: getIndex(card), letter };
    enqueue("choose_letter", parameters, (response) => updateCard(card, response));
  }

  function runAction(card, action) {
    if (action === "open-editor") return openEditor(card);
    if (action === "close-editor") return closeEditor(card);
    if (card.querySelector(".glyph")) return chooseLetter(card, null);
    const edited = action === "edit" ? [...card.querySelectorAll("textarea")].map((box) => box.value) : null;
    const parameters = { index: getIndex(card), action, edited, sampled: getView() === "sample" };
    enqueue("decide_row", parameters, (response) => updateCard(card, response));
  }

  function decideDocument(card, { documentAction: action, question }) {
    if (!confirmDiscard() || (question && !confirm(question))) return;
    const [index, offset] = [getIndex(card), Number(card.parentElement.dataset.offset)];
    const findCard = () => list.querySelector(`[data-index="${index}"]`);
    enqueue("decide_document", { index, action }, () => loadList({ offset, findCard }));
  }

  list.addEventListener("click", ({ target }) => {
    const [card, data] = [target.closest("article"), target.closest("button")?.dataset ?? {}];
    if (data.action) runAction(card, data.action);
    else if (data.documentAction) decideDocument(card, data);
    else if (data.turn) turnPage(card, Number(data.turn));
    else if (data.letter) chooseLetter(card, data.letter);
    else if (data.offset && confirmDiscard()) loadList({ offset: Number(data.offset), findCard: findPendingCard });
    else if (target.matches("figure img")) target.classList.toggle("zoomed");
    // On a click, and not when a button gets the focus: the image would move the button before it is released.
    if (card) selectCard(card);
  });
  list.addEventListener("focusin", ({ target }) => {
    if (target.matches("article:focus-visible")) selectCard(target);
  });
  list.addEventListener("change", ({ target }) => {
    const letter = target.name === "letter" && target.value.trim().normalize();
    if (letter) chooseLetter(target.closest("article"), letter);
  });

  // A row's Undo button appears only with the server's response, and its shortcut may come before that.
  function isAvailable(card, action) {
    const button = action === "reset" && !card.querySelector(".glyph") ? "keep" : action;
    return card.querySelector(`.card:not(.editing) [data-action="${button}"]`);
  }

  // Shortcuts go by key position, so that they work with an Arabic keyboard layout too.
  document.addEventListener("keydown", (event) => {
    const card = event.target.closest("article");
    if (event.isComposing) return;
    if (event.target.matches("article textarea")) {
      if (event.key === "Escape") closeEditor(card);
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) runAction(card, "edit");
      return;
    }
    if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    const action = SHORTCUTS[event.code];
    if (event.key === "/") form.elements.search.focus();
    else if (event.key === "ArrowDown") card ? focusNextCard(card) : focusCard(findPendingCard());
    else if (event.key === "ArrowUp" && card) focusCard(card.previousElementSibling);
    else if (!event.repeat && card && isAvailable(card, action)) {
      runAction(card, action);
      if (action === "keep" || action === "drop") focusNextCard(card);
    } else return;
    event.preventDefault();
  });

  // The letter buttons follow the text field that has the focus, and leave the focus in it.
  root.addEventListener("focusin", ({ target }) => {
    if (target.matches("textarea")) target.after(letters);
    else if (target.type === "search") target.parentElement.after(letters);
  });
  letters.addEventListener("mousedown", (event) => event.preventDefault());
  letters.addEventListener("click", ({ target, shiftKey }) => {
    const letter = target.dataset.insert;
    if (!letter) return;
    const previous = letters.previousElementSibling;
    (previous.querySelector("input") ?? previous).focus();
    document.execCommand("insertText", false, shiftKey ? letter.toUpperCase() : letter);
  });

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (confirmDiscard()) loadList();
  });
  form.addEventListener("change", ({ target }) => target.type !== "search" && form.requestSubmit());
  loadList({ findCard: findPendingCard });
}
