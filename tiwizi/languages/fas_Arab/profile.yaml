code: fas_Arab
name: Persian
aliases: [fa, farsi, pes, pes_Arab, persan, فارسی]
direction: rtl
letters: آابپتثجچحخدذرزژسشصضطظعغفقکگلمنوهیءأؤئ
extra_keys: "\u200c"

# Not `spaces`: indentation carries meaning in an answer. Not `invisible`: PDF‌ها needs its half-space.
repairs: [line_ends, half_spaces, presentation_forms]

# What no rule touches. Unbounded spans end at the next delimiter, so a stray one costs linear time.
protect: |-
  (?x:
    # Code: fenced, inline and indented.
      ```(?:[^`]++|`(?!``))*+(?:```|\Z) | ~~~(?:[^~]++|~(?!~~))*+~~~ | ``(?:[^`\n]++|`(?!`))++`` | `[^`\n]++`
    | (?m:^)(?:\ {4}|\t)[ \t]*+[A-Za-z_\#/<{}][^\n]*+
    # Code that lost its fence: a string given to a call or a variable.
    | [(=\[][ ]?[a-z]?(?:"[^"\n]{0,300}+"|'[^'\n]{0,300}+')(?<=[A-Za-z0-9_][ ]?[(=\[][^\n]{2,305})
    # Addresses.
    | (?:https?|ftp)://\S++ | www\.\S++
    # Mathematics.
    | \$\$[^$]++\$\$ | \$[^$\s][^$\n]{0,300}+(?<!\s)\$(?!\d) | \\\([^\n]{0,300}?\\\) | \\\[[\s\S]{0,600}?\\\]
    # Verses in ornate brackets.
    | [﴿﴾][^﴿﴾]++[﴿﴾]
    # A quotation with no Persian letter or common Persian word, and with a sign of Arabic.
    | (?=[«“"][^«»“”"\n]{0,600}?
        (?: [ةإٱ] | (?:[\u064c-\u0652][^\u064c-\u0652«»“”"\n]{0,4}){3}
          | (?<![^\s«“"])(?:[وفب]?ال(?!بته|[اآ]ن|گو|کتر|كتر|ماس|فبا|هام|تهاب|زام|بر[زت]|مپي|كل)\p{L}{2}|(?:في|إلى|على|لا|هذا|قد|كان)(?!\p{L})) ))
      [«“"](?![^«»“”"\n]{0,600}?(?<![^\s«“"])(?:است|را|از|در|كه|اين|براي)(?!\p{L}))
      [^«»“”"\nپچژگکی\u200c]{1,600}+[»”"]
  )

rules:
  # Control characters, direction marks and zero-width spaces. The two joiners stay.
  - when: &invisible '[\x00-\x08\x0e-\x1f\x7f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]'
    find: *invisible
    replace: ''

  # A hamza or a madda that was typed apart from its letter.
  - {when: '[\u0653-\u0655]', find: '[او][\u0653-\u0655]', form: NFC}

  # Letters of the Arabic keyboard. Every hamza stays.
  - when: &arabic '[يىك]'
    find: *arabic
    # Unquoted Arabic: a run of words with no Persian letter or common Persian word. It needs a strong sign of Arabic,
    # two weak ones, or one weak one if it is a complete sentence. Persian has isolated weak signs, as in فوق العاده.
    unless: &arabic_run |-
      (?x:
        (?(DEFINE)
          (?<word> (?<![\p{L}\p{M}\u200c])
            (?!(?:است|را|از|در|كه|اين|براي|با|ن?مي|ها(?![ ]ه[وي](?!\p{L}))|هاي|شد|شده|كرد|بود|يك|تا|نيز|خود)(?![\p{L}\p{M}\u200c]))
            [\u0621-\u0652\u0670\u0671]++ (?![\u0653-\u065f\u0672-\u06d3\u200c]) )
          (?<gap> (?: [^\u0621-\u0652\u0670-\u06d3\u200c\n.!?؟:`$=~\\﴿﴾] | :(?!//) | \.(?=\d) ){1,80}+ )
          (?<strong> (?= و?(?:أ\p{L}|(?:هذا|هذه|ذلك|التي|الذي|لن|لقد|وفي|ولم|لماذا)(?!\p{L}))
            | [\p{L}\p{M}]{0,20}?(?:[ةإٱ]|(?:[\u064c-\u0652]\p{L}?){3}) ) (?&word) )
          (?<weak> (?= [وفبك]?ال(?!بته|[اآ]ن|گو|كتر|ماس|فبا|هام|تهاب|زام|بر[زت]|كل)\p{L}{2} | لل\p{L}{2} | \p{L}++ًا
            | [وف]?(?:في|فيه|فيها|على|عليك|عليكم|عن|لا|لم|قد|كان|هو|هي|مع|لكم|انا|نحن|ماذا|هل|ليس|يكون|حيث|كما|كذلك)(?!\p{L}) )
            (?&word) )
        )
        (?:[٠-٩]{1,20}+[ ])?+ (?=[\u0621-\u064a\u0671]) (?<![\p{L}\p{M}\u200c]) (?<!(?&word)،?[ ])
        (?= (?:(?&word)(?&gap)){0,40}? (?: (?&strong) | (?&weak)(?&gap) (?:(?&word)(?&gap)){0,10}? (?&weak) )
          | (?<=(?:\A|[\n.!?؟:])\W{0,4}) (?=(?:(?&word)(?&gap)){0,40}?(?&weak)) (?&word) (?:(?&gap)(?&word)){1,40}+ \W{0,4}?(?:[\n.!?؟]|\Z) )
        (?&word) (?:(?&gap)(?&word))++ (?:[ ،]++[٠-٩]++)?+
      )
    table: {ي: ی, ى: ی, ك: ک}
  # Letters of the Kurdish, Urdu and Pashto keyboards, except in a sentence with a sign of those languages.
  # Kurdish ە never joins the next letter, so it also stood for a half-space.
  - when: '[ەہھۂڪګ]'
    find: '[ەہھۂڪګ](?:(?<=\p{L}.)|(?=\p{L}))'
    unless: |-
      (?x: (?<![^\n.!?؟۔:«»“”"()])
        (?= [^\n.!?؟۔:«»“”"()]*? (?: [ڕڵۆێڤٹڈڑںےټډړښږځڅڼېۍۇۈۋڭ] | ئە | ە\p{L}{1,4}ە | (?<!\p{L})لە | [پتجچک]ھ
          | (?<!\p{L})(?:اور|کا|کو|کی|یہ|وہ|ہو|ہی)(?!\p{L}) ) )
        [^\n.!?؟۔:«»“”"()]++ )
    table: {ە: "ه\u200c", ہ: ه, ھ: ه, ۂ: ۀ, ڪ: ک, ګ: گ}
  # Arabic digits become Persian ones; ASCII digits stay.
  - when: &digits '[٠-٩]'
    find: *digits
    unless: *arabic_run
    table: {٠: ۰, ١: ۱, ٢: ۲, ٣: ۳, ٤: ۴, ٥: ۵, ٦: ۶, ٧: ۷, ٨: ۸, ٩: ۹}
  # Letters stretched for looks. A tatweel that ends a word, as in هـ, stays.
  - {when: ـ, find: '(?<=[آ-غف-يپچژکگی])ـ++(?=[آ-غف-يپچژکگی])', replace: ''}

  # A half-space that does nothing: doubled, at the edge of a word, or between a letter that never joins and a
  # suffix. Elsewhere after such a letter it may be all that parts two words.
  - when: '\u200c'
    find: '(?<![\p{L}\p{M}\p{N}])\u200c|\u200c++(?![\p{L}\p{N}])|(?<=[اآأدذرزژوؤ])\u200c(?=(?:ها(?:ی(?:ی|م|ت|ش|[متش]ان)?|[مش]|[متش]ون|ست)?|تر(?:ی|ین)?)(?!\p{L}))'
    replace: ''

  # The verb prefix. Before anything but a verb ending, or after "cup of", می is wine.
  - when: 'می '
    find: |-
      (?x: (?<![\p{L}\p{M}\u200c]) (?<!(?:جام|ساغر|پیاله|باده|خم|ماه)[ ]) (ن?می)[ ]
        (?! (?:ناب|سرخ|باقی|صافی|لعل|گلگون|کهن|نوشین|این|آن|هم|که|به|چه|همه|باید|نیست|است|بود|من|ای|مینور|بمل|ماژور)(?!\p{L}) )
        (?= \p{L}+(?:[مید]|ن|ه|ت)(?:[شت]|ش[وا]ن)?(?!\p{L}) ) )
    replace: "\\1\u200c"
  # The same prefix glued to a common verb. Nouns such as میدان and میزان have no verb ending, or are left out.
  - when: 'می\p{L}{2}'
    find: |-
      (?x: (?<![\p{L}\p{M}\u200c]) (ن?می)
        (?= (?: (?:شو|کن|توان|تون|خواه|باش|ده|گوی|گیر|رو|دار|بین|رس|خور|زن|آی|ساز|یاب|خوان|نویس|آور|گذار|فهم)(?:م|ی|د|ه|یم|ید|ین|ند|ن)
              | (?:شد|کرد|توانست|تونست|خواست|داد|گفت|گرفت|رفت|داشت|دید|رسید|خورد|آمد|دانست)(?:م|ی|یم|ید|ند|ن)?
              | دان(?:م|د|یم|ید|ند) | دون(?:م|یم|ید) | خوا(?:م|ی|د|یم|ین|ن) | ش(?:ه|یم|ن) | گ(?:ه|م|ن) | ده | دن )
            (?!\p{L}) ) )
    replace: "\\1\u200c"

  # Plural and superlative suffixes, and the endings that follow a silent ه. The rule above for letters that
  # never join then takes the half-space out of مادرها. Alone, تر also means "wet", so it needs a known adjective.
  - when: ' (?:ها|تر)|ه ا'
    find: |-
      (?x: (?<=[آ-غف-يپچژکگی]{2})(?<!(?<!\p{L})(?:از|به|با|در|را|که|تا|یا|اما|آره|گفت|پسوند|نشانه|علامت)) [ ]
        (?= (?: ها(?:ی(?:ی|م|ت|ش|مان|تان|شان)?|[مش]|[متش]ون|ست)? | ترین(?:\u200cها)? ) (?![\p{L}\p{M}\u200c]) (?<!های(?=[ ]و[ ]هوی))
              (?<!ها(?=[ ](?:هو|هي|هنا|أنا|أنت|نحن)(?!\p{L})))
          | (?<=\p{L}{2}ه[ ]) (?:ام|ات|اش|ایم|اید|اند) (?![\p{L}\p{M}\u200c]) (?![ ](?:آر|پی|دی|بی|اس)(?!\p{L}))
          | (?<=\p{L}{2}ه[ ]) ای (?![\p{L}\p{M}\u200c]) (?![ ](?:کاش|دوست|خدا|وای|دل|یار|عزیز|پسر|جان|مرد|آنکه|پی|دی|بی|اس|آی)(?!\p{L}))
          | (?<=(?<!\p{L})(?:بزرگ|کوچک|سریع|ساده|آسان|راحت|سخت|مهم|قوی|دقیق|مناسب|کم|بیش|پایین|بالا|طولانی|کوتاه|ارزان|گران|پیچیده|سنگین|سبک|جدید|قدیمی|زیبا|سالم|عمیق|زود|دیر|نزدیک)[ ]) تری? (?![\p{L}\p{M}\u200c]) ) )
    replace: "\u200c"

  # Spaces, only between Persian words.
  - when: '  |\xa0'
    find: '(?<=[آ-غف-يپچژکگی،؛؟])(?:[ \xa0]{2,}+|\xa0)(?=[آ-غف-يپچژکگی])'
    replace: ' '

# Model-written.
example_prompts:
  - سلام! خودت را معرفی کن.
  - برای یک سفر سه‌روزه به شیراز برنامه بچین.
  - فرق «برگزار» و «برگذار» چیست؟
  - یک تابع پایتون بنویس که اول بودن یک عدد را بررسی کند.

# Model-written.
labels:
  message: پیام
  send: ارسال
  stop: توقف
  retry: دوباره
  clear: پاک کردن
  undo_clear: بازگرداندن
  half_space: نیم‌فاصله
  settings: تنظیمات
  system_prompt: دستور سیستم
  temperature: دما
  repeat_penalty: جریمهٔ تکرار
  max_tokens: بیشترین تعداد توکن
  waiting: در انتظار مدل…
  reading: در حال خواندن…
  stopped: متوقف شد.
  failed: مدل با خطا روبه‌رو شد. لطفاً دوباره تلاش کنید.
  empty_reply: مدل چیزی ننوشت. دوباره تلاش کنید.
  length_limit: پاسخ به سقف طول رسید و ناتمام ماند.
  out_of_context: مدل دیگر این بخش از گفت‌وگو را نمی‌بیند.
  busy: "ارسال نشد: افراد زیادی در انتظار مدل هستند. لطفاً یک دقیقهٔ دیگر تلاش کنید."
  message_too_long: "ارسال نشد: پیام بیش از حد طولانی است. لطفاً {count} نویسه از آن کم کنید."
  system_prompt_too_long: "ارسال نشد: دستور سیستم در بخش تنظیمات بیش از حد طولانی است. لطفاً {count} نویسه از آن کم کنید."
  introduction_assistant: یک مدل زبانی برای فارسی. ممکن است اشتباه کند؛ نکته‌های مهم را بررسی کنید.
  introduction_base: این یک مدل پایه است، نه دستیار؛ متن شما را با یک سطر محتمل ادامه می‌دهد.
  introduction_scratch: مدلی کوچک که از صفر آموزش دیده است. دستیار نیست و دانشی ندارد؛ فقط پیامی می‌نویسد که می‌تواند در ادامه بیاید.
